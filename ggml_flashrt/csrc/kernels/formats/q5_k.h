// Q5_K: 256 values in 176 bytes. As Q4_K, with 32 bytes after the scales whose bit n is the fifth of the n-th 32
// values.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/k_quants.cuh"
#endif

namespace flashrt::formats {

struct q5_k : Defaults {
    static constexpr Format kType = GGML_TYPE_Q5_K;
    static constexpr int kChunkBytes = 176, kAlignment = 16;

#ifdef __CUDACC__
    static __device__ __forceinline__ uint32_t codes(const char * chunk, int block, int half, int i) {
        const uint32_t fifth = word_of_eight(chunk + 16, i) >> 2 * block << (4 - half);
        return (word_of_eight(chunk + 48 + 32 * block, i) >> 4 * half & kLowNibbles) | (fifth & 0x10101010);
    }

    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        KQuant<q5_k>::dot(slice, unit, sums);
    }

    static __device__ __forceinline__ KWords<5> load(const char * chunk, int block, int t) {
        return KScales(chunk, block).words<5>(t, [&](int half, int i) { return codes(chunk, block, half, i); });
    }
#endif
};

} // namespace flashrt::formats
