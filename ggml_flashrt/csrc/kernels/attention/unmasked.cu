// Attention with no mask over heads of 72. A warp takes 16 queries of one head, and a block shares K and V.
#include "kernels/attention/cache.h"
#include "kernels/attention/softmax.cuh"
#include "kernels/matmul/staged.cuh"

namespace flashrt::attention {
namespace {

constexpr int kHeadSize = UnmaskedArgs::kHeadSize, kPieces = kHeadSize / 8, kSteps = ceil_div(kHeadSize, 16);
constexpr int kCells = 64, kStages = 4;

// An odd number of pieces makes no bank conflicts. The last one is loaded apart, for four groups of cells at once.
using Tile = uint4[kCells][kPieces];
static_assert(kPieces == 9, "the loads below take eight pieces and one");

struct Shared {
    Tile keys[kStages], values[kStages];
};

// A warp's queries as a high and a low half, in units of log 2. The last step is half zeros.
struct Queries {
    uint4 high[kSteps], low[kSteps];

    __device__ __forceinline__ Queries(const UnmaskedArgs & args, int first) {
        const float * q = args.q + blockIdx.z * args.q_sequence_stride + blockIdx.y * args.q_head_stride;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
            uint32_t halves[2][4] = {};
#pragma unroll
            for (int i = 0; i < 4 && 16 * step + i / 2 * 8 < kHeadSize; ++i) {
                const float * row = q + min(first + i % 2 * 8, args.queries - 1) * args.q_query_stride;
                const QueryPair pair(reinterpret_cast<const float2 *>(row)[8 * step + i / 2 * 4 + threadIdx.x % 4],
                                     args.scale);
                halves[0][i] = pair.high;
                halves[1][i] = pair.low;
            }
            high[step] = bit_cast<uint4>(halves[0]);
            low[step] = bit_cast<uint4>(halves[1]);
        }
    }

    __device__ __forceinline__ void score(float (&scores)[kCells / 8][4], const Tile & keys) const {
        const int lane = threadIdx.x % 32;
        const auto add = [&](int group, int step, uint32_t first, uint32_t second) {
            mma_f16(scores[group], low[step], first, second);
            mma_f16(scores[group], high[step], first, second);
        };
#pragma unroll
        for (int i = 0; i < kCells / 4; ++i) {
            const int group = i % (kCells / 8), half = i / (kCells / 8);
            const uint4 k = load_tiles<false>(&keys[8 * group + lane % 8][4 * half + lane / 8]);
            add(group, 2 * half, k.x, k.y);
            add(group, 2 * half + 1, k.z, k.w);
        }
#pragma unroll
        for (int group = 0; group < kCells / 8; group += 4) {
            const uint4 k = load_tiles<false>(&keys[8 * group + lane][kPieces - 1]);
            add(group, kSteps - 1, k.x, 0);
            add(group + 1, kSteps - 1, k.y, 0);
            add(group + 2, kSteps - 1, k.z, 0);
            add(group + 3, kSteps - 1, k.w, 0);
        }
    }
};

// A lane has two queries, eight apart.
struct Sums {
    Softmax<Rounding::prefill> softmax[2];
    float out[kPieces][4] = {};

    // Turns scores into weights. Only the first `count` cells exist.
    __device__ __forceinline__ void weigh(float (&scores)[kCells / 8][4], int count) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float top = kNoScore, total = 0.0f;
#pragma unroll
            for (int i = 0; i < kCells / 4; ++i) {
                float & score = scores[i / 2][2 * row + i % 2];
                score = i / 2 * 8 + int(threadIdx.x % 4) * 2 + i % 2 < count ? score : -INFINITY;
                top = fmaxf(top, score);
            }
            const float kept = softmax[row].raise(lane_max<4>(top));
#pragma unroll
            for (int i = 0; i < kCells / 4; ++i) {
                float & score = scores[i / 2][2 * row + i % 2];
                total += score = softmax[row].weight(score);
            }
            softmax[row].add(kept, total);
#pragma unroll
            for (int i = 0; i < 2 * kPieces; ++i) {
                out[i / 2][2 * row + i % 2] *= kept;
            }
        }
    }

    __device__ __forceinline__ void add(const float (&weights)[kCells / 8][4], const Tile & values) {
        const int lane = threadIdx.x % 32;
        const auto of_step = [&](int step) {
            const auto pair = [&](int group, int row) {
                return pack_halves(weights[group][2 * row], weights[group][2 * row + 1]);
            };
            return uint4{pair(2 * step, 0), pair(2 * step, 1), pair(2 * step + 1, 0), pair(2 * step + 1, 1)};
        };
#pragma unroll
        for (int step = 0; step < kCells / 16; step += 2) {
            const uint4 first = of_step(step), second = of_step(step + 1);
#pragma unroll
            for (int piece = 0; piece < kPieces; ++piece) {
                const uint4 v = load_tiles<true>(&values[16 * step + lane][piece]);
                mma_f16(out[piece], first, v.x, v.y);
                mma_f16(out[piece], second, v.z, v.w);
            }
        }
    }
};

template <typename Args>
__global__ void __launch_bounds__(UnmaskedArgs::kThreads, 2) attend_unmasked(const __grid_constant__ Args args) {
    extern __shared__ __align__(16) char memory[];
    Shared & shared = *reinterpret_cast<Shared *>(memory);
    const int head = blockIdx.y, sequence = blockIdx.z, kv_head = head / (args.heads / args.kv_heads);
    const CacheReader keys(args.k, sequence, kv_head, 0), values(args.v, sequence, kv_head, 0);
    // Past the last cell, a tile repeats it.
    const auto request = [&](int tile) {
#pragma unroll 1
        for (int i = threadIdx.x; i < kCells * kPieces && tile * kCells < args.cells; i += UnmaskedArgs::kThreads) {
            const int row = i / kPieces, piece = i % kPieces, cell = min(tile * kCells + row, args.cells - 1);
            keys.copy(&shared.keys[tile % kStages][row][piece], cell, piece);
            values.copy(&shared.values[tile % kStages][row][piece], cell, piece);
        }
        commit_copies();
    };
    pdl_wait();
    for (int tile = 0; tile < kStages; ++tile) {
        request(tile);
    }
    const int first = blockIdx.x * UnmaskedArgs::kQueries + warp_index() * 16 + threadIdx.x % 32 / 4;
    const Queries queries(args, first);
    Sums sums;
#pragma unroll 1
    for (int tile = 0; tile * kCells < args.cells; ++tile) {
        await_copies<kStages - 1>();
        __syncthreads();
        float scores[kCells / 8][4] = {};
        queries.score(scores, shared.keys[tile % kStages]);
        sums.weigh(scores, args.cells - tile * kCells);
        sums.add(scores, shared.values[tile % kStages]);
        __syncthreads();
        request(tile + kStages);
    }

    // Neighbouring lanes trade pairs, so that each has four values of one query.
    const bool odd = threadIdx.x % 2;
    const float totals[2] = {lane_sum<4>(sums.softmax[0].total), lane_sum<4>(sums.softmax[1].total)};
    const float factor = reciprocal(odd ? totals[1] : totals[0]);
    const int query = first + 8 * odd;
    const size_t start =
        ((size_t(sequence) * args.queries + query) * args.heads + head) * kHeadSize + threadIdx.x % 4 / 2 * 4;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
        const float(&x)[4] = sums.out[piece];
        const float a = __shfl_xor_sync(kAllLanes, odd ? x[0] : x[2], 1),
                    b = __shfl_xor_sync(kAllLanes, odd ? x[1] : x[3], 1);
        const float4 quad = (odd ? float4{a, b, x[2], x[3]} : float4{x[0], x[1], a, b}) * factor;
        if (query < args.queries) {
            *reinterpret_cast<float4 *>(args.out + start + 8 * piece) = quad;
            if constexpr (batched::kStages<Args>) {
                stage_quad(args.staging, start + 8 * piece, quad);
            }
        }
    }
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const UnmaskedArgs & args) {
    launch_with<Shared, kSharedBytes>(queue, grid, attend_unmasked<UnmaskedArgs>, args);
}

} // namespace flashrt::attention

void flashrt::batched::launch(const Queue & queue, const Grid & grid, const Staged<attention::UnmaskedArgs> & args) {
    using namespace attention;
    launch_with<Shared, kSharedBytes>(queue, grid, attend_unmasked<Staged<UnmaskedArgs>>, args);
}
