// Q/K norm, RoPE and the KV store for many tokens. A warp takes a few heads of one token, and finds its angles once.
#include "core/launch.cuh"
#include "kernels/attention/cache.h"
#include "kernels/rows/heads.h"
#include "kernels/rows/norm.cuh"

namespace flashrt {

constexpr int kHeadWarps = HeadsArgs::kWarps;

// A lane holds kPairs pairs of each of kHeads heads. A pair is two values that RoPE turns, or else two neighbours.
template <int kHeads, int kPairs>
static __global__ void __launch_bounds__(32 * kHeadWarps) turn_heads(const __grid_constant__ BatchedHeadsArgs args) {
    const HeadsArgs::Share share = args.share(blockIdx.x * kHeadWarps + warp_index(), kHeads);
    const int which = share.which, heads = share.count;
    const HeadOps & ops = args.ops[which];
    const int token = blockIdx.y, size = ops.head_size;
    pdl_begin(args.constant);
    int2 places[kPairs];
    float2 weights[kPairs];
#pragma unroll
    for (int j = 0; j < kPairs; ++j) {
        const int pair = threadIdx.x % 32 + 32 * j;
        places[j] = ops.rope.neox && 2 * pair < ops.rope.dims ? int2{pair, pair + ops.rope.dims / 2}
                                                              : int2{2 * pair, 2 * pair + 1};
        weights[j] = ops.norm.weight && places[j].y < size
                         ? float2{ops.norm.weight[places[j].x], ops.norm.weight[places[j].y]}
                         : float2{1.0f, 1.0f};
    }
    pdl_wait();

    const int column = share.first * size;
    const size_t start = size_t(token) * args.heads[which] * size + column;
    float2 values[kHeads][kPairs], turns[kPairs];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
#pragma unroll
        for (int j = 0; j < kPairs; ++j) {
            const auto load = [&](int place) {
                return h < heads && place < size ? args.in[which][start + h * size + place] : 0.0f;
            };
            values[h][j] = {load(places[j].x), load(places[j].y)};
        }
    }
    const int position = ops.rope.positions ? ops.rope.positions[token] : 0;
    char * const row = static_cast<char *>(ops.out) + (ops.cache_rows ? ops.cache_rows[token] * ops.cache_row_bytes
                                                                      : (start - column) * sizeof(float));
#pragma unroll
    for (int j = 0; j < kPairs; ++j) {
        const int pair = threadIdx.x % 32 + 32 * j;
        turns[j] = 2 * pair < ops.rope.dims ? rope_rotation(ops.rope, position, pair) : float2{1.0f, 0.0f};
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
        float squares[1] = {};
#pragma unroll
        for (const float2 & x : values[h]) {
            squares[0] = fmaf(x.x, x.x, fmaf(x.y, x.y, squares[0]));
        }
        const float found = warp_norm_factor(squares, size, ops.norm.eps), factor = ops.norm.weight ? found : 1.0f;
        const auto store = [&](int place, float x) {
            if (h < heads && place < size) {
                store_plain_value(ops.cache_rows, row, column + h * size + place, x);
            }
        };
#pragma unroll
        for (int j = 0; j < kPairs; ++j) {
            const float x0 = values[h][j].x * factor * weights[j].x, x1 = values[h][j].y * factor * weights[j].y;
            store(places[j].x, fmaf(x0, turns[j].x, -x1 * turns[j].y));
            store(places[j].y, fmaf(x0, turns[j].y, x1 * turns[j].x));
        }
    }
}

void launch(const Queue & queue, const Grid & grid, const BatchedHeadsArgs & args) {
    const auto narrow = args.warp_heads() == 1 ? turn_heads<1, 2> : turn_heads<HeadsArgs::kMostHeads, 2>;
    launch_kernel(queue, grid, args.is_plain() ? narrow : turn_heads<1, BatchedHeadsArgs::kWidest / 64>, args);
}

} // namespace flashrt
