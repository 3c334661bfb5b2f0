// Head norms, RoPE, rotations and the KV store with stock's bits. A warp takes a few heads of one token.
#include "core/launch.cuh"
#include "kernels/rows/exact_head.cuh"
#include "kernels/rows/heads.h"

namespace flashrt {

constexpr int kHeadWarps = HeadsArgs::kWarps;

template <int kPerLane, int kHeads, bool kPlain>
static __global__ void __launch_bounds__(32 * kHeadWarps) finish_head(const __grid_constant__ ExactHeadsArgs args) {
    const auto [which, first, count] = args.share(blockIdx.x * kHeadWarps + warp_index(), kHeads);
    const int size = args.ops[which].head_size, token = blockIdx.y;
    pdl_begin(args.constant);
    ExactHead<kPerLane, kPlain> head(args.ops[which]);
    pdl_wait();
    if (count <= 0) {
        return;
    }
    head.locate(token);
    head.aim(args.heads[which] * size);
    const size_t first_head = size_t(token) * args.heads[which] + first;
    float values[kHeads][kPerLane];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
        head.finish(args.in[which] + (first_head + min(h, count - 1)) * head.input_stride(), values[h]);
    }
    __syncwarp(); // the output may be the input
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
        if (h < count) {
            head.store((first + h) * size, values[h]);
        }
    }
}

void launch(const Queue & queue, const Grid & grid, const ExactHeadsArgs & args) {
    const auto plain = args.warp_heads() == 1 ? finish_head<4, 1, true> : finish_head<4, HeadsArgs::kMostHeads, true>;
    const auto any = args.widest() <= 128   ? finish_head<4, 1, false>
                     : args.widest() <= 256 ? finish_head<8, 1, false>
                                            : finish_head<kMaxHeadSize / 32, 1, false>;
    launch_kernel(queue, grid, args.is_plain() ? plain : any, args);
}

} // namespace flashrt
