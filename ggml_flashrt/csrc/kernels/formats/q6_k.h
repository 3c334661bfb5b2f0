// Q6_K: 256 values in 210 bytes. 128 bytes of low nibbles, 64 of high pairs of bits, a signed scale for each 16
// values, and an F16 factor. In each 128 values, a byte of nibbles holds j and j + 64, and a byte of pairs j + 32n.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/pieces.cuh"
#endif

namespace flashrt::formats {

struct q6_k : Defaults {
    static constexpr Format kType = GGML_TYPE_Q6_K;
    static constexpr int kChunkBytes = 210, kAlignment = 2;
    static constexpr int kPairsAt = 128, kScalesAt = 192, kFactorAt = 208;
    static constexpr float kGain = kSteppedGain;
    static constexpr int words_together(int tiles) { return tiles == 1 ? 8 : tiles < 8 ? 4 : 2; }

#ifdef __CUDACC__
    // A thread of stock's takes eight bytes of nibbles, so a unit is 32 values and the 32 that lie 64 further on.
    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        const char * chunk = slice.weights + unit / 4 * kChunkBytes;
        const int side = unit % 2, upper = unit / 2 % 2;
        const Words nibbles(chunk + unit % 4 * 32), pairs(chunk + kPairsAt + 32 * upper);
        float totals[4] = {};
#pragma unroll
        for (int n = 0; n < 2; ++n) {
            const Quants x(slice, unit - side + n, side);
            const uint16_t scales = read<uint16_t>(chunk + kScalesAt + 8 * upper + 4 * n + 2 * side);
            // Four times a weight is a signed byte.
            const auto weights = [&](int i) {
                const uint32_t low = n ? nibbles[i] >> 2 : nibbles[i] << 2, high = pairs[i] << (6 - 4 * n - 2 * side);
                return int(((low & 0x3c3c3c3c) | (high & 0xc0c0c0c0)) ^ 0x80808080);
            };
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const int dot =
                    __dp4a(weights(2 * j + 1), x.words[2 * j + 1], __dp4a(weights(2 * j), x.words[2 * j], 0));
                totals[j] = fmaf(x.step * 0.25f, float(dot * int8_t(scales >> j / 2 * 8)), totals[j]);
            }
        }
        const float factor = __half2float(read<half>(chunk + kFactorAt));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            sums[j] = fmaf(factor, totals[j], sums[j]);
        }
    }

    static __device__ __forceinline__ SteppedWords<32> load(const char * chunk, int block, int t) {
        const Words bytes = kTunedLoads ? Words(chunk).after_bits(block % 2 * 4) : Words(chunk);
        const int first = first_value(t) / 4, upper = block / 2, n = kTunedLoads ? 0 : block % 2;
        SteppedWords<32> words;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const uint32_t low = bytes[16 * upper + 8 * h + first + 2 * i] >> 4 * n;
                const uint32_t high = bytes[kPairsAt / 4 + 8 * upper + first + 2 * i] >> 4 * n << (4 - 2 * h);
                words.codes[h][i] = (low & 0x0f0f0f0f) | (high & 0x30303030);
            }
        }
        const auto step = [&](int h) {
            return __half2float(read<half>(chunk + kFactorAt)) *
                   float(read<int8_t>(chunk + kScalesAt + 4 * block + 2 * h + t / 2));
        };
        words.set_steps(step(0), step(1));
        return words;
    }
#endif
};

} // namespace flashrt::formats
