// F16. Batches stay with stock, which keeps three more bits of each weight than BF16 would.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/pieces.cuh"
#endif

namespace flashrt::formats {

struct f16 : FloatDefaults {
    static constexpr Format kType = GGML_TYPE_F16;
    static constexpr int kChunkBytes = 512;
    static constexpr bool kDecodes = false;

#ifdef __CUDACC__
    // With `half_sums`, each sum holds a pair of F16.
    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        const uint4 bits = read<uint4>(slice.weights + 16 * unit);
        const auto weights = [&](int j) { return bit_cast<half2>(word_of(bits, j)); };
        if (slice.half_sums) {
            float2 pairs[4];
            load_pairs(slice, unit, pairs);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                sums[j] = bit_cast<float>(__hfma2(weights(j), __float22half2_rn(pairs[j]), bit_cast<half2>(sums[j])));
            }
        } else {
            add_pairs(slice, unit, sums, [&](int j) { return __half22float2(weights(j)); });
        }
    }
#endif
};

} // namespace flashrt::formats
