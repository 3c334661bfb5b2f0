// Router logits for a tile of experts and tokens in each block, whose warps share out the row.
//
// Routing amplifies every lost bit, so operands go to the tensor cores as a high and a low BF16 half. The norm's
// factor is the same along a row, so it is applied to the finished sum.
#include "core/launch.cuh"
#include "kernels/moe/groups.h"
#include "kernels/ptx/halves.cuh"
#include "kernels/rows/norm.cuh"

namespace flashrt::batched {

// Eight values as BF16 pairs, and what rounding took from them.
struct Halves {
    uint32_t high[4], low[4];
};

static __device__ __forceinline__ Halves split(float4 a, float4 b) {
    const float2 pairs[4] = {{a.x, a.y}, {a.z, a.w}, {b.x, b.y}, {b.z, b.w}};
    Halves halves;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const uint2 pair = split_pair(pairs[i].x, pairs[i].y);
        halves.high[i] = pair.x;
        halves.low[i] = pair.y;
    }
    return halves;
}

template <bool kBf16>
static __device__ __forceinline__ Halves load_weights(const void * matrix, int at) {
    if constexpr (kBf16) {
        const uint4 bits = static_cast<const uint4 *>(matrix)[at / 8];
        return {{bits.x, bits.y, bits.z, bits.w}, {}};
    } else {
        const float4 * quads = static_cast<const float4 *>(matrix) + at / 4;
        return split(quads[0], quads[1]);
    }
}

// With 96 registers, a block of 16 warps starts beside a block of the narrow matmul.
template <bool kBf16, int kWarps, int kExpertTiles, int kTokenTiles>
static __global__ void __maxnreg__(kWarps > 8 ? 96 : 224) logits_tile(const __grid_constant__ LogitsArgs args) {
    constexpr int kExperts = 16 * kExpertTiles, kTokens = 8 * kTokenTiles;
    __shared__ float sums[kWarps][kTokens][kExperts + 4];
    __shared__ float squares[kWarps][kTokens];
    const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int experts = args.groups.experts, first_expert = kExperts * blockIdx.x, first_token = kTokens * blockIdx.y;
    const Weights & matrix = args.router.weights;
    const int width = matrix.width;
    const float * norm_weight = args.router.norm_weight ? args.router.norm_weight : args.norm.weight;
    const auto row = [&](int expert) {
        expert = min(first_expert + expert, args.rows() - 1);
        return expert < experts ? matrix.row(0, expert)
                                : args.router.shared_gate + (expert - experts) * matrix.row_bytes;
    };
    pdl_begin(args.constant);
    if (blockIdx.y == 0 && threadIdx.x == 0 && first_expert < experts) {
        prefetch(row(0), min(kExperts, experts - first_expert) * matrix.row_bytes);
    }
    struct Step {
        Halves rows[2 * kExpertTiles];
        float4 weight[2];
    };
    const auto load_step = [&](int first) {
        const int k = first + 8 * t;
        Step step;
#pragma unroll
        for (int i = 0; i < 2 * kExpertTiles; ++i) {
            step.rows[i] = load_weights<kBf16>(row(8 * i + g), k);
        }
        step.weight[0] = *reinterpret_cast<const float4 *>(norm_weight + k);
        step.weight[1] = *reinterpret_cast<const float4 *>(norm_weight + k + 4);
        return step;
    };
    // The steps that precede the wait, as many as registers allow.
    constexpr int kEarly = kExpertTiles > 1 ? 1 : kBf16 ? 4 : 2;
    Step early[kEarly];
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
        early[i] = load_step(min(32 * (warp + i * kWarps), width - 32));
    }
    pdl_wait();

    float sum[kExpertTiles][kTokenTiles][4] = {}, square[kTokenTiles] = {};
    const auto load_x = [&](int first, float4(&x)[kTokenTiles][2]) {
#pragma unroll
        for (int n = 0; n < 2 * kTokenTiles; ++n) {
            const size_t token = min(first_token + n / 2 * 8 + g, args.tokens - 1);
            x[n / 2][n % 2] = first < width
                                  ? reinterpret_cast<const float4 *>(args.x + token * width + first)[2 * t + n % 2]
                                  : float4{};
        }
    };
    const auto multiply = [&](const Step & step, const float4(&x)[kTokenTiles][2]) {
        Halves in[kTokenTiles];
#pragma unroll
        for (int n = 0; n < kTokenTiles; ++n) {
            in[n] = split(x[n][0] * step.weight[0], x[n][1] * step.weight[1]);
            square[n] += sum_of_squares(x[n][0]) + sum_of_squares(x[n][1]);
        }
#pragma unroll
        for (int m = 0; m < kExpertTiles; ++m) {
            const Halves &upper = step.rows[2 * m], &lower = step.rows[2 * m + 1];
#pragma unroll
            for (int part = 0; part < 2 * kTokenTiles; ++part) {
                const int n = part / 2, i = part % 2 * 2;
                const uint4 high{upper.high[i], lower.high[i], upper.high[i + 1], lower.high[i + 1]};
                if (!kBf16) {
                    mma_bf16(sum[m][n], {upper.low[i], lower.low[i], upper.low[i + 1], lower.low[i + 1]}, in[n].high[i],
                             in[n].high[i + 1]);
                }
                mma_bf16(sum[m][n], high, in[n].low[i], in[n].low[i + 1]);
                mma_bf16(sum[m][n], high, in[n].high[i], in[n].high[i + 1]);
            }
        }
    };
    float4 x[kEarly][kTokenTiles][2];
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
        load_x(32 * (warp + i * kWarps), x[i]);
    }
#pragma unroll
    for (int i = 0; i < kEarly; ++i) {
        multiply(early[i], x[i]);
    }
#pragma unroll 2
    for (int first = 32 * (warp + kEarly * kWarps); first < width; first += 32 * kWarps) {
        load_x(first, x[0]);
        multiply(load_step(first), x[0]);
    }
#pragma unroll
    for (int n = 0; n < kTokenTiles; ++n) {
        square[n] = lane_sum<4>(square[n]);
        if (t == 0) {
            squares[warp][8 * n + g] = square[n];
        }
#pragma unroll
        for (int i = 0; i < 4 * kExpertTiles; ++i) {
            sums[warp][8 * n + 2 * t + i % 2][i / 2 * 8 + g] = sum[i / 4][n][i % 4];
        }
    }
    __syncthreads();

    for (int item = threadIdx.x; item < kTokens * kExperts; item += 32 * kWarps) {
        const int token = item / kExperts, expert = item % kExperts;
        const int index = first_expert + expert;
        if (first_token + token < args.tokens && index < args.rows()) {
            const float factor =
                norm_factor<kWarps, kTokens>(&squares[0][token], width, args.norm.eps) * args.router.gain;
            const float logit = tree_sum<kWarps, kTokens *(kExperts + 4)>(&sums[0][token][expert]) * factor;
            if (index < experts) {
                args.logits[size_t(first_token + token) * experts + index] =
                    matrix.bias ? logit + matrix.bias[index] : logit;
            } else {
                args.shared_logits[(first_token + token) * args.shared_rows + index - experts] = logit;
            }
        }
    }
    for (int i = threadIdx.x; blockIdx.x + blockIdx.y == 0 && i <= experts; i += blockDim.x) {
        args.groups.counts[i] = 0;
    }
}

template <const LogitsTile & kTile>
static auto kernel_for(bool bf16) {
    return bf16 ? logits_tile<true, kTile.warps, kTile.expert_tiles, kTile.token_tiles>
                : logits_tile<false, kTile.warps, kTile.expert_tiles, kTile.token_tiles>;
}

void launch(const Queue & queue, const Grid & grid, const LogitsArgs & args) {
    const bool bf16 = args.router.weights.format == GGML_TYPE_BF16;
    launch_kernel(queue, grid, is_wide(args.tokens) ? kernel_for<kWideLogits>(bf16) : kernel_for<kNarrowLogits>(bf16),
                  args);
}

} // namespace flashrt::batched
