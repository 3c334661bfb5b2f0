// BF16.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/pieces.cuh"
#endif

namespace flashrt::formats {

struct bf16 : FloatDefaults {
    static constexpr Format kType = GGML_TYPE_BF16;
    static constexpr int kChunkBytes = 512, kSlotBlocks = 1, kRowTiles = 1;

#ifdef __CUDACC__
    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        const uint4 bits = read<uint4>(slice.weights + 16 * unit);
        add_pairs(slice, unit, sums,
                  [&](int j) { return __bfloat1622float2(bit_cast<nv_bfloat162>(word_of(bits, j))); });
    }

    struct Raw {
        uint2 quads[2][2];

        __device__ __forceinline__ uint4 decode(int half) const {
            const uint2 first = quads[half][0], second = quads[half][1];
            return {permute(first.x, first.y, 0x5410), permute(second.x, second.y, 0x5410),
                    permute(first.x, first.y, 0x7632), permute(second.x, second.y, 0x7632)};
        }
    };

    static __device__ __forceinline__ Raw load(const char * chunk, int block, int t) {
        const char * from = static_cast<const char *>(__builtin_assume_aligned(chunk + 128 * block, 16));
        const auto quad = [&](int value) { return read<uint2>(from + 2 * (first_value(t) + value)); };
        return {{{quad(0), quad(8)}, {quad(32), quad(40)}}};
    }
#endif
};

} // namespace flashrt::formats
