// Q8_0: 32 values in 34 bytes. An F16 scale, then signed bytes.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/pieces.cuh"
#endif

namespace flashrt::formats {

struct q8_0 : Defaults {
    static constexpr Format kType = GGML_TYPE_Q8_0;
    static constexpr int kHalfBytes = 34, kChunkBytes = 8 * kHalfBytes;
    static constexpr int kLaneValues = 32, kSlotBlocks = 2;
    static constexpr bool kSharedBytes = false;
    static constexpr float kGain = kSteppedGain;

#ifdef __CUDACC__
    // A thread of stock's takes eight values.
    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        const char * from = slice.weights + unit * kHalfBytes;
        const Words codes(from + 2);
        const Quants x(slice, unit / 2, unit % 2);
        const float scale = __half2float(read<half>(from)) * x.step;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const int dot =
                __dp4a(int(codes[2 * j + 1]), x.words[2 * j + 1], __dp4a(int(codes[2 * j]), x.words[2 * j], 0));
            sums[j] = fmaf(scale, float(dot), sums[j]);
        }
    }

    static __device__ __forceinline__ SteppedWords<128> load(const char * chunk, int block, int t) {
        SteppedWords<128> words;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const char * from = chunk + (2 * block + h) * kHalfBytes;
            const Words codes(from + 2 + first_value(t), h ? 0 : 2);
            words.codes[h][0] = codes[0] ^ 0x80808080;
            words.codes[h][1] = codes[2] ^ 0x80808080;
        }
        const auto step = [&](int h) { return __half2float(read<half>(chunk + (2 * block + h) * kHalfBytes)); };
        words.set_steps(step(0), step(1));
        return words;
    }
#endif
};

} // namespace flashrt::formats
