// Router logits for 16 experts and 8 tokens in each block, whose warps share out the row.
//
// Routing amplifies every lost bit, so operands go to the tensor cores as a high and a low BF16 half. The norm's
// factor is the same along a row, so it is applied to the finished sum.
#include <cuda_bf16.h>

#include "core/launch.cuh"
#include "kernels/batched.h"
#include "kernels/stock_math.cuh"

namespace flashrt::batched {

constexpr int kRouterWarps = 16;

// Eight values as BF16 pairs, and what rounding took from them.
struct Halves {
    uint32_t high[4], low[4];
};

static __device__ __forceinline__ Halves split(float4 a, float4 b) {
    const float2 pairs[4] = {{a.x, a.y}, {a.z, a.w}, {b.x, b.y}, {b.z, b.w}};
    Halves halves;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const nv_bfloat162 high = __float22bfloat162_rn(pairs[i]);
        const float2 kept = __bfloat1622float2(high);
        halves.high[i] = bit_cast<uint32_t>(high);
        halves.low[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(pairs[i].x - kept.x, pairs[i].y - kept.y));
    }
    return halves;
}

template <bool kBf16>
static __device__ __forceinline__ Halves load_weights(const void * matrix, size_t at) {
    if constexpr (kBf16) {
        const uint4 bits = static_cast<const uint4 *>(matrix)[at / 8];
        return {{bits.x, bits.y, bits.z, bits.w}, {}};
    } else {
        const float4 * quads = static_cast<const float4 *>(matrix) + at / 4;
        return split(quads[0], quads[1]);
    }
}

template <bool kBf16>
static __global__ void __launch_bounds__(32 * kRouterWarps) logits_tile(const __grid_constant__ LogitsArgs args) {
    __shared__ __align__(16) float sums[8][16][kRouterWarps];
    __shared__ __align__(16) float squares[8][kRouterWarps];
    const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int experts = args.groups.experts;
    const size_t rows[2] = {size_t(min(16 * int(blockIdx.x) + g, experts - 1)) * args.width,
                            size_t(min(16 * int(blockIdx.x) + g + 8, experts - 1)) * args.width};
    pdl_begin(args.constant);
    if (blockIdx.y == 0 && threadIdx.x <= 16) {
        const int row_bytes = args.width * (kBf16 ? 2 : 4);
        const size_t row = min(16 * int(blockIdx.x) + int(threadIdx.x), experts - 1);
        if (threadIdx.x < 16) {
            prefetch(static_cast<const char *>(args.matrix.data) + row * row_bytes, row_bytes);
        } else {
            prefetch(args.norm.weight, args.width * sizeof(float));
        }
    }
    pdl_wait();

    const float * x = args.x + size_t(min(8 * int(blockIdx.y) + g, args.tokens - 1)) * args.width;
    float sum[4] = {}, square = 0.0f;
#pragma unroll 4
    for (int first = 32 * warp; first < args.width; first += 32 * kRouterWarps) {
        const int k = first + 8 * t;
        const float4 * values = reinterpret_cast<const float4 *>(x + k);
        const float4 * weight = reinterpret_cast<const float4 *>(args.norm.weight + k);
        const Halves upper = load_weights<kBf16>(args.matrix.data, rows[0] + k);
        const Halves lower = load_weights<kBf16>(args.matrix.data, rows[1] + k);
        const Halves in = split(values[0] * weight[0], values[1] * weight[1]);
        square += sum_of_squares(values[0]) + sum_of_squares(values[1]);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const uint4 high{upper.high[i], lower.high[i], upper.high[i + 1], lower.high[i + 1]};
            if (!kBf16) {
                mma_bf16(sum, {upper.low[i], lower.low[i], upper.low[i + 1], lower.low[i + 1]}, in.high[i],
                         in.high[i + 1]);
            }
            mma_bf16(sum, high, in.low[i], in.low[i + 1]);
            mma_bf16(sum, high, in.high[i], in.high[i + 1]);
        }
    }
    square = lane_sum<4>(square);
    if (t == 0) {
        squares[g][warp] = square;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        sums[2 * t + i % 2][g + i / 2 * 8][warp] = sum[i];
    }
    __syncthreads();

    const int token = 8 * blockIdx.y + threadIdx.x / 16, expert = 16 * blockIdx.x + threadIdx.x % 16;
    if (threadIdx.x < 8 * 16 && token < args.tokens && expert < experts) {
        const float factor = rms_factor(tree_sum<kRouterWarps>(squares[threadIdx.x / 16]), args.width, args.norm.eps);
        args.logits[size_t(token) * experts + expert] =
            tree_sum<kRouterWarps>(sums[threadIdx.x / 16][threadIdx.x % 16]) * factor;
    }
    for (int i = threadIdx.x; blockIdx.x + blockIdx.y == 0 && i <= experts; i += blockDim.x) {
        args.groups.counts[i] = 0;
    }
}

void router_logits(const Queue & queue, const LogitsArgs & args) {
    const dim3 grid(ceil_div(args.groups.experts, 16), ceil_div(args.tokens, 8));
    launch(queue, args.matrix.bf16 ? logits_tile<true> : logits_tile<false>, grid, 32 * kRouterWarps, 0, args);
}

} // namespace flashrt::batched
