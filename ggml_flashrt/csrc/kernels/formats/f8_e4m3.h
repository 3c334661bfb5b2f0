// FP8 as E4M3, a byte for each value.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include <cuda_fp8.h>

#include "kernels/formats/pieces.cuh"
#endif

namespace flashrt::formats {

struct f8_e4m3 : FloatDefaults {
    static constexpr Format kType = GGML_TYPE_F8_E4M3;
    static constexpr int kChunkBytes = 256, kSlotBlocks = 2;

#ifdef __CUDACC__
    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        const uint2 bits = read<uint2>(slice.weights + 8 * unit);
        add_pairs(slice, unit, sums, [&](int j) {
            return __half22float2(__nv_cvt_fp8x2_to_halfraw2((j < 2 ? bits.x : bits.y) >> j % 2 * 16, __NV_E4M3));
        });
    }

    struct Raw {
        uint32_t quads[2][2];

        // Below the sign, a code moved up by four bits is a BF16 that is too small by 2^120.
        __device__ __forceinline__ uint4 decode(int half) const {
            const auto pair = [](uint32_t high_bytes) {
                const uint32_t bits = (high_bytes >> 4 & 0x07f007f0) | (high_bytes & 0x80008000);
                return bit_cast<uint32_t>(__hmul2(bit_cast<nv_bfloat162>(bits), __float2bfloat162_rn(0x1p120f)));
            };
            const uint32_t first = quads[half][0], second = quads[half][1];
            return {pair(first << 8), pair(second << 8), pair(first), pair(second)};
        }
    };

    static __device__ __forceinline__ Raw load(const char * chunk, int block, int t) {
        const char * from = static_cast<const char *>(__builtin_assume_aligned(chunk + 64 * block, 16));
        const auto quad = [&](int value) { return read<uint32_t>(from + first_value(t) + value); };
        return {{{quad(0), quad(8)}, {quad(32), quad(40)}}};
    }
#endif
};

} // namespace flashrt::formats
