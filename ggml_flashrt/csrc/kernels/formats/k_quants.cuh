// What Q4_K and Q5_K share. A chunk starts with two F16 factors and, for each 32 values, a 6-bit scale and minimum.
#pragma once

#include "kernels/formats/pieces.cuh"

namespace flashrt::formats {

constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

// Words t and t + 4. Codes count from their middle, where a weight is small, so that BF16 holds what is added well.
template <int kCodeBits>
struct KWords {
    static constexpr float kMiddle = 1 << (kCodeBits - 1);
    static constexpr float kUnit = 0x1p-6f; // of a code that has been counted from the middle

    uint32_t codes[2][2]; // as in SteppedWords; but of four bits, as they are stored
    nv_bfloat162 steps, middles;

    __device__ __forceinline__ uint4 decode(int half) const {
        const int lift = kCodeBits == 4 ? 4 * half : 0;
        const nv_bfloat162 to_units = __float2bfloat162_rn(0x1p127f / (1 << lift));
        return byte_pairs(codes[half], kCodeBits == 4 ? 0xf << lift : 0xff, [&](nv_bfloat162 pair) {
            return __hfma2(__hfma2(pair, to_units, __float2bfloat162_rn(-kMiddle * kUnit)), twice(steps, half),
                           twice(middles, half));
        });
    }
};

// The scales of one block.
class KScales {
public:
    __device__ __forceinline__ KScales(const char * chunk, int block) {
        const uint4 header = read<uint4>(chunk);
        factors_ = __half22float2(bit_cast<half2>(header.x));
        // The first two blocks have their six bits in a byte. The others have four in the last word, and two above
        // those.
        const auto unpack = [&](uint32_t own, uint32_t nibbles) {
            return (block < 2 ? own & 0x3f3f3f3f : (nibbles & kLowNibbles) | (own >> 2 & 0x30303030)) >> block % 2 * 16;
        };
        scales_ = unpack(header.y, header.w);
        minima_ = unpack(header.z, header.w >> 4);
    }

    // `codes(half, i)` are values 4i to 4i + 3 of a half. Thread j of stock's takes words j and j + 4 of both halves.
    template <typename Codes>
    __device__ __forceinline__ void dot(const Slice & slice, int block, float (&sums)[4], Codes codes) const {
        float dots[4] = {}, minima[4] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Quants x(slice, block, half);
            const int scale = scales_ >> 8 * half & 0xff, minimum = permute(minima_, 0, 0x1111 * half);
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const auto times_input = [&](int low, int high) {
                    return __dp4a(high, x.words[j + 4], __dp4a(low, x.words[j], 0));
                };
                dots[j] = fmaf(x.step, float(times_input(codes(half, j), codes(half, j + 4)) * scale), dots[j]);
                minima[j] = fmaf(x.step, float(times_input(minimum, minimum)), minima[j]);
            }
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            sums[j] += fmaf(factors_.x, dots[j], -(factors_.y * minima[j]));
        }
    }

    template <int kCodeBits, typename Codes>
    __device__ __forceinline__ KWords<kCodeBits> words(int t, Codes codes) const {
        using Made = KWords<kCodeBits>;
        Made words;
        float steps[2], middles[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            words.codes[half][0] = codes(half, first_value(t) / 4);
            words.codes[half][1] = codes(half, first_value(t) / 4 + 2);
            steps[half] = factors_.x / Made::kUnit * float(scales_ >> 8 * half & 0xff);
            middles[half] =
                fmaf(steps[half], Made::kMiddle * Made::kUnit, -factors_.y * float(minima_ >> 8 * half & 0xff));
        }
        words.steps = __floats2bfloat162_rn(steps[0], steps[1]);
        words.middles = __floats2bfloat162_rn(middles[0], middles[1]);
        return words;
    }

private:
    float2 factors_;
    uint32_t scales_, minima_; // a byte for each half
};

// Word i of 32 bytes that start on 16. For a constant i, neighbours load together.
__device__ __forceinline__ uint32_t word_of_eight(const char * bytes, int i) {
    return static_cast<const uint32_t *>(__builtin_assume_aligned(bytes, 16))[i];
}

// A format of this kind, from its chunk's size and its `codes(chunk, block, half, i)`.
template <typename F>
struct KQuant {
    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        const char * chunk = slice.weights + unit / 4 * F::kChunkBytes;
        KScales(chunk, unit % 4).dot(slice, unit, sums, [&](int half, int i) {
            return F::codes(chunk, unit % 4, half, i);
        });
    }
};

} // namespace flashrt::formats
