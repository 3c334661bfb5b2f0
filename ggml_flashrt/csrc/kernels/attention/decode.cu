// Split-KV decode attention. A block reads one split of one KV head once, for up to eight query heads.
//
// The MMA's 16 rows hold the eight heads twice, as high and low F16 halves of Q and then of P, which keeps about 20
// bits. An MMA sums over k in any order, and its columns can be any values, so a lane takes K and V in pieces of 16
// bytes. Each warp copies its own tiles to shared memory, two ahead.
#include "core/launch.cuh"
#include "kernels/attention/attention.h"
#include "kernels/attention/cache.h"
#include "kernels/attention/softmax.cuh"

namespace flashrt::attention {
namespace {

constexpr int kWarps = SplitArgs::kWarps;
constexpr int kTileCells = 16;
constexpr int kWarpTiles = SplitArgs::kSplitCells / kTileCells / kWarps;
constexpr int kGroup = SplitArgs::kGroupHeads;

using State = Softmax<Rounding::decode>;

// Two values as F16, and what rounding took from them, times kLowGain.
__device__ __forceinline__ uint2 split(float a, float b) {
    const half2 high = __floats2half2_rn(a, b);
    const float2 kept = __half22float2(high);
    return {bit_cast<uint32_t>(high),
            bit_cast<uint32_t>(__floats2half2_rn((a - kept.x) * kLowGain, (b - kept.y) * kLowGain))};
}

__device__ __forceinline__ uint4 fragment(uint2 first, uint2 second) {
    return {first.x, first.y, second.x, second.y};
}

__device__ __forceinline__ float joined(const float (&sums)[4], int i) {
    return fmaf(sums[i + 2], 1.0f / kLowGain, sums[i]);
}

// Where a cell's piece goes, so that the lanes of a fragment use different banks.
__device__ __forceinline__ int key_place(int cell, int piece) {
    return piece ^ cell % 2 * 4;
}

__device__ __forceinline__ int value_place(int cell, int piece) {
    return piece ^ (cell & 6);
}

template <int kHeadSize>
union WarpMemory {
    struct {
        uint4 keys[kTileCells][kHeadSize / 8], values[kTileCells][kHeadSize / 8];
    } stages[2];
    struct {
        float out[kGroup][kHeadSize + 4];
        float2 stats[kGroup];
    } result;
};

template <int kHeadSize>
__global__ void __launch_bounds__(32 * kWarps, 3) attend_split(const __grid_constant__ SplitArgs args) {
    extern __shared__ __align__(16) char memory[];
    auto * const shared = reinterpret_cast<WarpMemory<kHeadSize> *>(memory);
    const int warp = warp_index(), lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const int ratio = args.heads / args.kv_heads, passes = ceil_div(ratio, kGroup);
    const int kv_head = blockIdx.x / passes, in_group = blockIdx.x % passes * kGroup;
    const int first_head = kv_head * ratio + in_group, heads = min(kGroup, ratio - in_group);
    const int sequence = blockIdx.z;
    pdl_wait();

    // Warps take the split's tiles in turn. Each lane keeps the mask and the cell of two columns.
    constexpr int kPieces = kHeadSize / 8;
    const CacheReader keys(args.k, sequence, kv_head, lane % kPieces),
        values(args.v, sequence, kv_head, lane % kPieces);
    const int column = blockIdx.y * SplitArgs::kSplitCells + (lane / 8 * kWarps + warp) * kTileCells + lane % 8;
    float masks[2];
    int cells[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        masks[half] = __half2float(__ushort_as_half(args.mask[sequence * args.mask_stride + column + 8 * half]));
        cells[half] = cell_of(args, sequence, column + 8 * half);
    }
    static_assert(kWarpTiles * 8 == 32, "a warp's lanes cover its tiles");

    const float4 * const query =
        reinterpret_cast<const float4 *>(args.q + sequence * args.q_sequence_stride +
                                         (first_head + min(g, heads - 1)) * args.q_head_stride) +
        2 * t;
    float4 raw_q[kHeadSize / 16];
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
        raw_q[i] = query[i / 2 * 8 + i % 2];
    }

    // Bit 8 * tile + i is set if the tile's column i or i + 8 can be seen.
    const uint32_t visible = __ballot_sync(kAllLanes, masks[0] != -INFINITY || masks[1] != -INFINITY);
    const auto request = [&](int tile) {
        if (tile < kWarpTiles && (visible >> 8 * tile & 0xff)) {
            auto & stage = shared[warp].stages[tile % 2];
            __syncwarp();
#pragma unroll
            for (int first = 0; first < kTileCells; first += 32 / kPieces) {
                const int cell = first + lane / kPieces, piece = lane % kPieces;
                const uint32_t row = __shfl_sync(kAllLanes, cells[first / 8], 8 * tile + cell % 8);
                keys.copy(&stage.keys[cell][key_place(cell, piece)], row);
                values.copy(&stage.values[cell][value_place(cell, piece)], row);
            }
        }
        commit_copies();
    };
#pragma unroll 1
    for (int tile = 0; tile < 2; ++tile) {
        request(tile);
    }
    uint4 q[kHeadSize / 16];
#pragma unroll
    for (int i = 0; i < kHeadSize / 16; ++i) {
        const float4 x = raw_q[i] * args.scale;
        q[i] = fragment(split(x.x, x.y), split(x.z, x.w));
    }

    float out[kHeadSize / 8][4] = {};
    State softmax;
#pragma unroll 1
    for (int tile = 0; tile < kWarpTiles; request(tile++ + 2)) {
        if ((visible >> 8 * tile & 0xff) == 0) {
            continue;
        }
        await_copies<1>();
        __syncwarp();
        const auto & stage = shared[warp].stages[tile % 2];
        float mask[4];
#pragma unroll
        for (int c = 0; c < 4; ++c) {
            mask[c] = __shfl_sync(kAllLanes, masks[c / 2], 8 * tile + 2 * t + c % 2);
        }

        float p[4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float scores[4] = {};
#pragma unroll
            for (int i = 0; i < kHeadSize / 32; ++i) {
                const uint4 key = stage.keys[8 * half + g][key_place(g, 4 * i + t)];
                mma_f16(scores, q[2 * i], key.x, key.y);
                mma_f16(scores, q[2 * i + 1], key.z, key.w);
            }
#pragma unroll
            for (int c = 2 * half; c < 2 * half + 2; ++c) {
                p[c] = mask[c] != -INFINITY ? joined(scores, c % 2) + mask[c] : -INFINITY;
            }
        }
        const float fade = softmax.raise(lane_max<4>(fmaxf(fmaxf(p[0], p[1]), fmaxf(p[2], p[3]))));
        softmax.total *= fade;
#pragma unroll
        for (float & x : p) {
            softmax.total += x = softmax.weight(x);
        }
        const uint4 weights = fragment(split(p[0], p[1]), split(p[2], p[3]));
        uint4 pieces[4];
#pragma unroll
        for (int n = 0; n < kHeadSize / 8; ++n) {
            if (n % 8 == 0) {
#pragma unroll
                for (int c = 0; c < 4; ++c) {
                    const int cell = c / 2 * 8 + 2 * t + c % 2;
                    pieces[c] = stage.values[cell][value_place(cell, n + g)];
                }
            }
            // Column g of tile n is value 64 * (n / 8) + 8 * g + n % 8 of the head.
            const auto word = [&](int c) { return reinterpret_cast<const uint32_t *>(&pieces[c])[n % 8 / 2]; };
            const int pick = n % 2 ? 0x7632 : 0x5410;
#pragma unroll
            for (float & x : out[n]) {
                x *= fade;
            }
            mma_f16(out[n], weights, permute(word(0), word(1), pick), permute(word(2), word(3), pick));
        }
    }

    __syncwarp();
    const float total = lane_sum<4>(softmax.total);
    if (t == 0) {
        shared[warp].result.stats[g] = {softmax.top, total};
    }
#pragma unroll
    for (int n = 0; n < kHeadSize / 8; n += 4) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            *reinterpret_cast<float4 *>(&shared[warp].result.out[g][64 * (n / 8) + 8 * (2 * t + i) + n % 8]) = {
                joined(out[n], i), joined(out[n + 1], i), joined(out[n + 2], i), joined(out[n + 3], i)};
        }
    }
    __syncthreads();

    for (int item = threadIdx.x; item < heads * kHeadSize / 4; item += 32 * kWarps) {
        const int head = item / (kHeadSize / 4), quad = item % (kHeadSize / 4);
        float2 stats{kNoScore, 0.0f};
        float4 sum{};
#pragma unroll
        for (int w = 0; w < kWarps; ++w) {
            stats.x = fmaxf(stats.x, shared[w].result.stats[head].x);
        }
#pragma unroll
        for (int w = 0; w < kWarps; ++w) {
            const float fade = State::fade(shared[w].result.stats[head].x - stats.x);
            stats.y = fmaf(shared[w].result.stats[head].y, fade, stats.y);
            sum = sum + reinterpret_cast<const float4 *>(shared[w].result.out[head])[quad] * fade;
        }
        const size_t partial = (size_t(sequence) * args.heads + first_head + head) * args.splits + blockIdx.y;
        reinterpret_cast<float4 *>(args.partial_out)[partial * (kHeadSize / 4) + quad] = sum;
        if (quad == 0) {
            reinterpret_cast<float2 *>(args.partial_stats)[partial] = stats;
        }
    }
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const SplitArgs & args) {
    with_head_size<128>(args.head_size, [&](auto size) {
        launch_with<WarpMemory<size>[kWarps], kSharedBytes>(queue, grid, attend_split<size>, args);
    });
}

} // namespace flashrt::attention
