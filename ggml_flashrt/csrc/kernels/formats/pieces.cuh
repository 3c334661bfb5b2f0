// What several formats do alike.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/formats/interface.h"
#include "kernels/ptx/instructions.cuh"

namespace flashrt::formats {

template <typename T>
__device__ __forceinline__ T read(const char * at) {
    return *reinterpret_cast<const T *>(at);
}

__device__ __forceinline__ uint32_t word_of(uint4 words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// Words in shared memory that may start on any byte.
class Words {
public:
    __device__ __forceinline__ explicit Words(const char * at) : Words(at, shared_address(at) % 4) {}

    // For a start that is known to lie `skew` bytes past a word's.
    __device__ __forceinline__ Words(const char * at, int skew) : aligned_(at - skew), shift_(8 * skew) {}

    // The same, `bits` further on, where they come to less than a word with the skew. It costs no instruction.
    __device__ __forceinline__ Words after_bits(int bits) const {
        Words later = *this;
        later.shift_ += bits;
        return later;
    }

    __device__ __forceinline__ uint32_t operator[](int i) const {
        return __funnelshift_r(read<uint32_t>(aligned_ + 4 * i), read<uint32_t>(aligned_ + 4 * i + 4), shift_);
    }

private:
    const char * aligned_;
    int shift_;
};

// The 32 quants of half a block of the input, and their step.
struct Quants {
    int words[8];
    float step;

    __device__ __forceinline__ Quants(const Slice & slice, int block, int half) {
        const QuantBlock & from = reinterpret_cast<const QuantBlock *>(slice.input)[block];
        const int4 * quads = reinterpret_cast<const int4 *>(from.quants) + 2 * half;
        const int4 low = quads[0], high = quads[1];
        words[0] = low.x, words[1] = low.y, words[2] = low.z, words[3] = low.w;
        words[4] = high.x, words[5] = high.y, words[6] = high.z, words[7] = high.w;
        step = from.scales[half];
    }
};

// The input of a unit of floats: a pair for each of stock's threads.
__device__ __forceinline__ void load_pairs(const Slice & slice, int unit, float2 (&pairs)[4]) {
    const FloatBlock & block = reinterpret_cast<const FloatBlock *>(slice.input)[unit / 8];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
        const float4 quad = *reinterpret_cast<const float4 *>(block.quads[odd][unit % 8]);
        pairs[2 * odd] = {quad.x, quad.y};
        pairs[2 * odd + 1] = {quad.z, quad.w};
    }
}

// Adds `weights(j)` times its pair of the input to thread j's sum.
template <typename Pair>
__device__ __forceinline__ void add_pairs(const Slice & slice, int unit, float (&sums)[4], Pair weights) {
    float2 pairs[4];
    load_pairs(slice, unit, pairs);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const float2 w = weights(j);
        sums[j] = fmaf(w.y, pairs[j].y, fmaf(w.x, pairs[j].x, sums[j]));
    }
}

// Where the values of word t start in half a block. Its other four lie eight further on.
__device__ __forceinline__ int first_value(int t) {
    return t / 2 * 16 + t % 2 * 4;
}

// The `bits` of each byte as pairs of BF16, for `finish`. Up to 255, an integer read as a BF16 is too small by 2^133.
template <typename Finish>
__device__ __forceinline__ uint4 byte_pairs(const uint32_t (&codes)[2], uint32_t bits, Finish finish) {
    const auto even = [&](uint32_t bytes) { return bytes & bits * 0x00010001; };
    const auto odd = [&](uint32_t bytes) { return permute(bytes, 0, 0x4341) & (bits == 0xff ? ~0u : even(~0u)); };
    const auto pair = [&](uint32_t two) { return bit_cast<uint32_t>(finish(bit_cast<nv_bfloat162>(two))); };
    return {pair(even(codes[0])), pair(even(codes[1])), pair(odd(codes[0])), pair(odd(codes[1]))};
}

__device__ __forceinline__ nv_bfloat162 twice(nv_bfloat162 halves, int half) {
    return half ? __high2bfloat162(halves) : __low2bfloat162(halves);
}

// Words t and t + 4 of a format whose weights are step * (code - kMiddle).
template <uint32_t kMiddle>
struct SteppedWords {
    uint32_t codes[2][2]; // of each half: four values, and the four that lie eight further on
    nv_bfloat162 steps;

    __device__ __forceinline__ void set_steps(float first, float second) {
        steps = __hmul2(__floats2bfloat162_rn(first, second), __float2bfloat162_rn(0x1p101f));
    }

    __device__ __forceinline__ uint4 decode(int half) const {
        const nv_bfloat162 lowest = __hmul2(steps, bit_cast<nv_bfloat162>(0x80008000 | kMiddle * 0x00010001));
        return byte_pairs(codes[half], 0xff,
                          [&](nv_bfloat162 pair) { return __hfma2(pair, twice(steps, half), twice(lowest, half)); });
    }
};

} // namespace flashrt::formats
