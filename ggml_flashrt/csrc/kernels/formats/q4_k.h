// Q4_K: 256 values in 144 bytes. After the scales, each block has 32 bytes that hold values j and j + 32.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/k_quants.cuh"
#endif

namespace flashrt::formats {

struct q4_k : Defaults {
    static constexpr Format kType = GGML_TYPE_Q4_K;
    static constexpr int kChunkBytes = 144, kAlignment = 16;
    static constexpr int kWordsAhead = 2;

#ifdef __CUDACC__
    static __device__ __forceinline__ uint32_t bytes(const char * chunk, int block, int i) {
        return word_of_eight(chunk + 16 + 32 * block, i);
    }

    static __device__ __forceinline__ uint32_t codes(const char * chunk, int block, int half, int i) {
        return bytes(chunk, block, i) >> 4 * half & kLowNibbles;
    }

    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        KQuant<q4_k>::dot(slice, unit, sums);
    }

    static __device__ __forceinline__ KWords<4> load(const char * chunk, int block, int t) {
        return KScales(chunk, block).words<4>(t, [&](int, int i) { return bytes(chunk, block, i); });
    }
#endif
};

} // namespace flashrt::formats
