// Q/K norm, RoPE and the KV store for many tokens. A warp takes a few heads of one token, and finds its angles once.
#include <cuda_fp16.h>

#include "core/launch.cuh"
#include "kernels/rows/heads.h"
#include "kernels/rows/stock_math.cuh"

namespace flashrt::batched {

constexpr int kHeadWarps = 4;

// A lane holds kPairs pairs of each of kHeads heads. A pair is two values that RoPE turns, or else two neighbours.
template <int kPairs, int kHeads>
static __global__ void __launch_bounds__(32 * kHeadWarps) turn_heads(const __grid_constant__ HeadsArgs args) {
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
    half * const cache =
        ops.cache_rows
            ? reinterpret_cast<half *>(static_cast<char *>(ops.out) + ops.cache_rows[token] * ops.cache_row_bytes) +
                  column
            : nullptr;
#pragma unroll
    for (int j = 0; j < kPairs; ++j) {
        const int pair = threadIdx.x % 32 + 32 * j;
        turns[j] = 2 * pair < ops.rope.dims ? rope_rotation(ops.rope, position, pair) : float2{1.0f, 0.0f};
    }
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
        float squares = 0.0f;
#pragma unroll
        for (const float2 & x : values[h]) {
            squares = fmaf(x.x, x.x, fmaf(x.y, x.y, squares));
        }
        squares = lane_sum(squares);
        const float factor = ops.norm.weight ? rms_factor(squares, size, ops.norm.eps) : 1.0f;
        const auto store = [&](int place, float x) {
            if (h < heads && place < size && cache) {
                cache[h * size + place] = __float2half(x);
            } else if (h < heads && place < size) {
                static_cast<float *>(ops.out)[start + h * size + place] = x;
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

template <int kPairs, int kHeads>
static void launch_heads(const Queue & queue, const HeadsArgs & args) {
    launch(queue, turn_heads<kPairs, kHeads>, dim3(ceil_div(args.shares(kHeads), kHeadWarps), args.tokens),
           32 * kHeadWarps, 0, args);
}

void finish_heads(const Queue & queue, const HeadsArgs & args) {
    if (args.widest() > 128) {
        launch_heads<kMaxHeadSize / 64, 1>(queue, args);
    } else {
        (args.tokens > 128 ? launch_heads<2, 4> : launch_heads<2, 1>)(queue, args);
    }
}

} // namespace flashrt::batched
