// Decoding NVFP4 blocks.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/ptx/instructions.cuh"

namespace flashrt {

// A NaN among four scale codes counts as zero, as in ggml.
__device__ __forceinline__ uint32_t zero_nans(uint32_t codes) {
    return codes & ~permute((codes & 0x7f7f7f7f) + 0x01010101, 0, 0xba98);
}

// A block's four scales, divided by 256.
__device__ __forceinline__ float4 decode_scales(uint32_t codes) {
    codes = zero_nans(codes);
    // Below the sign, an E4M3 code moved up by seven bits is an F16 with an exponent bias larger by eight.
    const auto decode = [](uint32_t high_bytes) {
        const uint32_t bits = (high_bytes >> 1 & 0x3f803f80) | (high_bytes & 0x80008000);
        return __half22float2(bit_cast<half2>(bits));
    };
    const float2 even = decode(codes << 8), odd = decode(codes);
    return {even.x, odd.x, even.y, odd.y};
}

// Twice the dot product of 16 codes with 16 integers in nibble order.
__device__ __forceinline__ int group_dot(uint32_t low, uint32_t high, int4 quants) {
    // Made to depend on the thread, or the compiler would copy it out of a uniform register for every lookup.
    const uint32_t small = 0x03020100 + threadIdx.y;
    int positive = 0, negative = 0;
    const auto add = [&](uint32_t nibbles, uint32_t flipped, int four) {
        // A set sign bit makes the lookup give zero, so one table serves both signs.
        positive = __dp4a(int(permute(small, 0x0c080604, nibbles)), four, positive);
        negative = __dp4a(int(permute(small, 0x0c080604, flipped)), four, negative);
    };
    const uint32_t low_flipped = low ^ 0x88888888, high_flipped = high ^ 0x88888888;
    add(low, low_flipped, quants.x);
    add(low >> 16, low_flipped >> 16, quants.y);
    add(high, high_flipped, quants.z);
    add(high >> 16, high_flipped >> 16, quants.w);
    return positive - negative;
}

// For tensor cores, weights are decoded to BF16, which holds code * scale exactly. They come out too small by this.
constexpr float kDecodedGain = 128.0f;

// A block's scales times 2^119: groups 0 and 2, then 1 and 3.
struct Bf16Scales {
    nv_bfloat162 even, odd;

    Bf16Scales() = default;

    __device__ __forceinline__ explicit Bf16Scales(uint32_t codes) {
        // Moved up by four bits, an unsigned E4M3 code is a BF16 that is too small by 2^120.
        const auto decode = [](uint32_t bits) {
            const nv_bfloat162 scales =
                __hmul2(bit_cast<nv_bfloat162>(bits & 0x07f007f0), __float2bfloat162_rn(0x1p120f));
            return __hmul2(scales, __float2bfloat162_rn(0x1p119f));
        };
        codes = zero_nans(codes);
        even = decode(codes << 4);
        odd = decode(codes >> 4);
    }

    // Stock reads a code's top bit as a sign.
    static __device__ __forceinline__ Bf16Scales with_signs(uint32_t codes) {
        Bf16Scales scales(codes);
        scales.even = bit_cast<nv_bfloat162>(bit_cast<uint32_t>(scales.even) | (codes << 8 & 0x80008000));
        scales.odd = bit_cast<nv_bfloat162>(bit_cast<uint32_t>(scales.odd) | (codes & 0x80008000));
        return scales;
    }

    __device__ __forceinline__ nv_bfloat162 operator[](int group) const {
        const nv_bfloat162 pair = group % 2 ? odd : even;
        return group < 2 ? __low2bfloat162(pair) : __high2bfloat162(pair);
    }
};

// Eight codes as four pairs: nibbles p and p + 4 in pair p. Pairs 0 and 1 have the first scale.
__device__ __forceinline__ uint4 decode_word(uint32_t word, nv_bfloat162 first, nv_bfloat162 second) {
    // One product puts a nibble at bits 6 and 12. Of those, the mask keeps the magnitude and the sign, which makes a
    // BF16 that is too small by 2^126.
    const auto pair = [&](uint32_t nibbles, uint32_t spread, nv_bfloat162 scale) {
        return bit_cast<uint32_t>(__hmul2(bit_cast<nv_bfloat162>(nibbles * spread & 0x81c081c0), scale));
    };
    const uint32_t high = word >> 8;
    return {pair(word & 0x000f000f, 0x1040, first), pair(word & 0x00f000f0, 0x104, first),
            pair(high & 0x000f000f, 0x1040, second), pair(high & 0x00f000f0, 0x104, second)};
}

__device__ __forceinline__ uint4 decode_word(uint32_t word, nv_bfloat162 scale) {
    return decode_word(word, scale, scale);
}

} // namespace flashrt
