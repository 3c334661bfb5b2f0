// The 4-bit floats of NVFP4 and MXFP4.
#pragma once

#include "kernels/formats/pieces.cuh"

namespace flashrt::formats {

// Twice the dot product of 16 codes with 16 integers in nibble order.
__device__ __forceinline__ int e2m1_dot(uint32_t low, uint32_t high, const int * quants) {
    // Made to depend on the thread, or the compiler would copy it out of a uniform register for every lookup.
    const uint32_t small = 0x03020100 + threadIdx.y;
    int positive = 0, negative = 0;
    const auto add = [&](uint32_t nibbles, uint32_t flipped, int four) {
        // A set sign bit makes the lookup give zero, so one table serves both signs.
        positive = __dp4a(int(permute(small, 0x0c080604, nibbles)), four, positive);
        negative = __dp4a(int(permute(small, 0x0c080604, flipped)), four, negative);
    };
    const uint32_t low_flipped = low ^ 0x88888888, high_flipped = high ^ 0x88888888;
    add(low, low_flipped, quants[0]);
    add(low >> 16, low_flipped >> 16, quants[1]);
    add(high, high_flipped, quants[2]);
    add(high >> 16, high_flipped >> 16, quants[3]);
    return positive - negative;
}

// Eight codes as four pairs of BF16, which holds code * scale exactly: nibbles p and p + 4 in pair p. Pairs 0 and 1
// have the first scale. They come out too small by 2^126.
__device__ __forceinline__ uint4 e2m1_pairs(uint32_t word, nv_bfloat162 first, nv_bfloat162 second) {
    // One product puts a nibble at bits 6 and 12. Of those, the mask keeps the magnitude and the sign.
    const auto pair = [&](uint32_t nibbles, uint32_t spread, nv_bfloat162 scale) {
        return bit_cast<uint32_t>(__hmul2(bit_cast<nv_bfloat162>(nibbles * spread & 0x81c081c0), scale));
    };
    const uint32_t high = word >> 8;
    return {pair(word & 0x000f000f, 0x1040, first), pair(word & 0x00f000f0, 0x104, first),
            pair(high & 0x000f000f, 0x1040, second), pair(high & 0x00f000f0, 0x104, second)};
}

// Words t and t + 4 of such a format.
struct E2m1Words {
    uint32_t codes[2];
    nv_bfloat162 scales;

    __device__ __forceinline__ uint4 decode(int half) const {
        const nv_bfloat162 scale = twice(scales, half);
        return e2m1_pairs(half ? codes[1] : codes[0], scale, scale);
    }
};

} // namespace flashrt::formats
