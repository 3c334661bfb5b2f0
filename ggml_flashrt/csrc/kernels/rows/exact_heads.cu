// Q/K norm, RoPE and the KV store with stock's bits. A warp takes a few heads of one token.
#include "core/launch.cuh"
#include "kernels/rows/exact_head.cuh"
#include "kernels/rows/heads.h"

namespace flashrt {

constexpr int kHeadWarps = HeadsArgs::kWarps;

template <int kPerLane, int kHeads>
static __global__ void __launch_bounds__(32 * kHeadWarps) finish_head(const __grid_constant__ ExactHeadsArgs args) {
    const auto [which, first, count] = args.share(blockIdx.x * kHeadWarps + warp_index(), kHeads);
    const int size = args.ops[which].head_size, token = blockIdx.y;
    pdl_begin(args.constant);
    ExactHead<kPerLane> head(args.ops[which]);
    pdl_wait();
    if (count <= 0) {
        return;
    }
    head.locate(token);
    head.aim(args.heads[which] * size);
    const size_t row_start = size_t(token) * args.heads[which] * size;
    float values[kHeads][kPerLane];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
        head.finish(args.in[which] + row_start + (first + min(h, count - 1)) * size, values[h]);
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
    const auto narrow = args.warp_heads() == 1 ? finish_head<4, 1> : finish_head<4, HeadsArgs::kMostHeads>;
    launch_kernel(queue, grid, args.has_wide_heads() ? finish_head<kMaxHeadSize / 32, 1> : narrow, args);
}

} // namespace flashrt
