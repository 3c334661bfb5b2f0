// A lone query's arithmetic on a quantized cache, with the bits of stock's vector kernel.
//
// There the query is quantized too, and each lane of a warp multiplies four values in every 128 of a key. Here four
// lanes share a key. A value's sum runs over all cells of a quarter of a tile, or for heads of 64 over every other one.
#pragma once

#include "kernels/attention/lone_query.cuh"

namespace flashrt::attention {

template <int kHeadSize, int kHeads>
struct QuantQueries {
    alignas(16) int words[kHeads][4][kHeadSize / 16 + 4]; // for each lane of a key
    alignas(16) float2 steps[kHeads][kHeadSize / 32];     // and for Q4_0 the sum of each block

    // A warp calls this for each block of a query.
    template <bool kNibbles>
    __device__ __forceinline__ void keep(int head, int place, float x) {
        const int lane = threadIdx.x % 32;
        const float step = warp_magnitude(x) * (1.0f / 127.0f);
        reinterpret_cast<int8_t *>(&words[head][place / 4 % 4][place / 16])[place % 4] =
            step == 0.0f ? 0 : int(roundf(x * reciprocal(step)));
        const auto of_four = [&](int i) { return __shfl_sync(kAllLanes, x, lane % 8 * 4 + i); };
        const float sum = kNibbles ? lane_sum<8>(of_four(0) + of_four(1) + of_four(2) + of_four(3)) : 0.0f;
        if (lane == 0) {
            steps[head][place / 32] = {step, sum};
        }
    }

    // A warp calls `keep(head, score)` with the score of key lane % 8, before the cap and the mask. It takes two heads
    // at a time.
    template <bool kNibbles, typename Keep>
    __device__ __forceinline__ void score(const uint4 (*keys)[kHeadSize / 16 + 1], int heads, Keep keep) const {
        constexpr int kBlocks = kHeadSize / 32, kSums = kBlocks < 4 ? 4 : 8;
        constexpr int kBlockBytes = cache_block_bytes(kNibbles ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0);
        const int part = threadIdx.x % 32 / 8;
        const char * key = reinterpret_cast<const char *>(keys[threadIdx.x % 8]);
        int codes[2 * kBlocks];
        float key_steps[kBlocks];
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
            const formats::Words stored(key + b * kBlockBytes + 2 + 4 * part, (b * kBlockBytes + 2) % 4);
            codes[2 * b] = kNibbles ? stored[0] & 0x0f0f0f0f : stored[0];
            codes[2 * b + 1] = kNibbles ? stored[0] >> 4 & 0x0f0f0f0f : stored[4];
            key_steps[b] = __half2float(formats::read<half>(key + b * kBlockBytes));
        }
        const auto own_part = [&](int head) {
            float sums[kSums] = {};
#pragma unroll
            for (int first = 0; first < 2 * kBlocks; first += 4) {
                const uint4 query = *reinterpret_cast<const uint4 *>(&words[head][part][first]);
                const float4 two = *reinterpret_cast<const float4 *>(&steps[head][first / 2]);
#pragma unroll
                for (int i = first; i < first + 4; ++i) {
                    const float dot = __dp4a(codes[i], int(formats::word_of(query, i % 4)), 0);
                    const float step = i % 4 < 2 ? two.x : two.z, total = i % 4 < 2 ? two.y : two.w;
                    float & sum = sums[i % kSums];
                    sum = kNibbles ? fmaf(key_steps[i / 2], fmaf(step, dot, -total), sum)
                                   : fmaf(key_steps[i / 2] * step, dot, sum);
                }
            }
            return tree_sum<kSums>(sums);
        };
#pragma unroll 1
        for (int head = 0; head < heads; head += 2) {
            const bool upper = part >= 2; // these lanes finish the second head
            const float first = own_part(head), second = own_part(head + 1);
            float sum = (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, 16);
            sum += __shfl_xor_sync(kAllLanes, sum, 8);
            if (part % 2 == 0) {
                keep(head + upper, sum);
            }
        }
    }
};

// Each of 128 threads sums two values for kHeads of the block's heads.
template <int kHeadSize, int kBlockHeads>
struct ValueSums {
    static constexpr int kChains = LoneQueryArgs::quant_chains(kHeadSize), kSets = 128 / (kHeadSize / 2 * kChains);
    static constexpr int kHeads = kBlockHeads / kSets;

    int place = threadIdx.x % (kHeadSize / 2) * 2, chain = threadIdx.x / (kHeadSize / 2) % kChains;
    int first_head = threadIdx.x / (kHeadSize / 2 * kChains) % kSets * kHeads;
    float2 sums[kHeads] = {};

    // Takes in the 32 cells of a quarter. `fade_of(head)` scales what was summed before.
    template <bool kNibbles, typename Row, int kStride, typename FadeOf>
    __device__ __forceinline__ void add(const Row * rows, const float (*weights)[kStride], FadeOf fade_of) {
        struct alignas(4 * kHeads) Weights {
            float of[kHeads];
        };
        const CacheCodes codes(kNibbles ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0, place);
#pragma unroll
        for (int cell = 0; cell < 32; cell += kChains) {
            const float2 value = codes.pair(reinterpret_cast<const char *>(rows + chain + cell));
            const auto own = *reinterpret_cast<const Weights *>(&weights[chain + cell][first_head]);
#pragma unroll
            for (int h = 0; h < kHeads; ++h) {
                const float weight = own.of[h], fade = fade_of(first_head + h);
                float2 & sum = sums[h];
                sum = cell ? float2{fmaf(weight, value.x, sum.x), fmaf(weight, value.y, sum.y)}
                           : float2{fmaf(fade, sum.x, weight * value.x), fmaf(fade, sum.y, weight * value.y)};
            }
        }
    }
};

} // namespace flashrt::attention
