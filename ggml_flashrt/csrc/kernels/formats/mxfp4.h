// MXFP4: 32 values in 17 bytes. An exponent, then bytes that hold values j and j + 16.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/e2m1.cuh"
#endif

namespace flashrt::formats {

struct mxfp4 : Defaults {
    static constexpr Format kType = GGML_TYPE_MXFP4;
    static constexpr int kBlockBytes = 2 * 17, kChunkBytes = 4 * kBlockBytes, kAlignment = 2;
    static constexpr InputForm kInput = InputForm::quants_by_16;
    static constexpr bool kSharedBytes = false;
    static constexpr float kGain = 0x1p32f;

#ifdef __CUDACC__
    // A thread of stock's takes eight bytes.
    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const char * from = slice.weights + unit * kBlockBytes + 17 * half;
            const Words codes(from + 1);
            const Quants x(slice, unit, half);
            const float scale = __uint_as_float(read<uint8_t>(from) << 23) * 0.5f * x.step;
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                float & sum = sums[2 * half + j];
                sum = fmaf(scale, float(e2m1_dot(codes[2 * j], codes[2 * j + 1], x.words + 4 * j)), sum);
            }
        }
    }

    // A scale above 2^33 becomes infinite.
    static __device__ __forceinline__ E2m1Words load(const char * chunk, int block, int t) {
        E2m1Words words;
        uint32_t scales = 0;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const char * from = chunk + block * kBlockBytes + 17 * half;
            const Words codes(from + 1);
            const uint32_t first = codes[t % 2] >> t / 2 * 4, second = codes[t % 2 + 2] << (4 - t / 2 * 4);
            words.codes[half] = (first & 0x0f0f0f0f) | (second & 0xf0f0f0f0);
            scales |= min(read<uint8_t>(from) + 126 - 32, 255) << (7 + 16 * half);
        }
        words.scales = bit_cast<nv_bfloat162>(scales);
        return words;
    }
#endif
};

} // namespace flashrt::formats
