// The cache types other than F16, with stock's roundings.
//
// A block of Q8_0 or Q4_0 has 32 values: an F16 step, then signed bytes, or bytes that hold values j and j + 16 plus 8.
#pragma once

#include "kernels/attention/cache.h"
#include "kernels/formats/pieces.cuh"
#include "kernels/rows/stock_math.cuh"

namespace flashrt {

// The largest in the warp.
__device__ __forceinline__ float warp_magnitude(float x) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fabsf(x))));
}

// A warp stores `count` values from `column` on. A lane holds values lane, lane + 32, and so on. All blocks' steps are
// found before any is stored, so that their shuffles overlap.
template <int kPerLane>
__device__ __forceinline__ void encode(CacheType type, void * row, int column, int count, const float (&x)[kPerLane]) {
    const int lane = threadIdx.x % 32, block_bytes = cache_block_bytes(type);
    if (type == GGML_TYPE_BF16) {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            if (32 * j + lane < count) {
                static_cast<nv_bfloat16 *>(row)[column + 32 * j + lane] = __float2bfloat16(x[j]);
            }
        }
        return;
    }
    float steps[kPerLane];
    int codes[kPerLane];
    const auto inverse = [](float step) { return step == 0.0f ? 0.0f : reciprocal(step); };
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
        steps[j] = warp_magnitude(x[j]);
    }
    if (type == GGML_TYPE_Q8_0) {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            steps[j] *= 1.0f / 127.0f;
            codes[j] = int(roundf(x[j] * inverse(steps[j])));
        }
    } else {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            const int first = __ffs(__ballot_sync(kAllLanes, fabsf(x[j]) == steps[j])) - 1;
            const float largest = __shfl_sync(kAllLanes, x[j], first);
            steps[j] = (steps[j] == 0.0f ? 0.0f : largest) * -0.125f;
            const int nibble = min(int(fmaf(x[j], inverse(steps[j]), 8.5f)), 15);
            codes[j] = nibble | __shfl_down_sync(kAllLanes, nibble, 16) << 4;
        }
    }
    char * block = static_cast<char *>(row) + column / 32 * block_bytes;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j, block += block_bytes) {
        if (32 * j < count && lane < block_bytes - 2) {
            block[2 + lane] = codes[j];
        }
        if (32 * j < count && lane == 0) {
            *reinterpret_cast<half *>(block) = __float2half(steps[j]);
        }
    }
}

// One thread's codes of a quantized head in shared memory, as bytes that are too large by `zero`.
struct CacheCodes {
    int step_at, codes_at, shift;
    uint32_t mask, flip;
    float zero;

    // For the values from `first` on, within one half of a block.
    __device__ __forceinline__ CacheCodes(CacheType type, int first) {
        const bool bytes = type == GGML_TYPE_Q8_0;
        step_at = first / 32 * cache_block_bytes(type);
        codes_at = step_at + 2 + first % (bytes ? 32 : 16);
        shift = bytes ? 0 : first / 16 % 2 * 4;
        mask = bytes ? ~0u : 0x0f0f0f0f;
        flip = bytes ? 0x80808080 : 0;
        zero = bytes ? 128.0f : 8.0f;
    }

    __device__ __forceinline__ uint32_t operator()(uint32_t word) const { return (word >> shift & mask) ^ flip; }

    // Eight values as F16. A byte under the exponent of 1,024 is that much more.
    __device__ __forceinline__ uint4 piece(const char * head) const {
        const formats::Words words(head + codes_at, codes_at % 4);
        const half2 step = __half2half2(formats::read<half>(head + step_at)), offset = __float2half2_rn(1024.0f + zero);
        const auto pair = [&](uint32_t codes, uint32_t selectors) {
            return bit_cast<uint32_t>(
                __hmul2_rn(__hsub2(bit_cast<half2>(permute(codes, 0x64, selectors)), offset), step));
        };
        const uint32_t low = (*this)(words[0]), high = (*this)(words[1]);
        return {pair(low, 0x4140), pair(low, 0x4342), pair(high, 0x4140), pair(high, 0x4342)};
    }

    // Two values. A byte moved up by eight bits under the exponent of 32,768 is that much more, and all is exact.
    __device__ __forceinline__ float2 pair(const char * head) const {
        const uint32_t codes = (*this)(formats::read<uint16_t>(head + codes_at));
        const float step = __half2float(formats::read<half>(head + step_at)), offset = step * -(32768.0f + zero);
        return {fmaf(__uint_as_float(permute(codes, 0x47, 0x4505)), step, offset),
                fmaf(__uint_as_float(permute(codes, 0x47, 0x4515)), step, offset)};
    }
};

__device__ __forceinline__ uint4 bf16_to_f16(uint4 piece) {
    const auto pair = [](uint32_t bits) {
        return bit_cast<uint32_t>(__float22half2_rn(__bfloat1622float2(bit_cast<nv_bfloat162>(bits))));
    };
    return {pair(piece.x), pair(piece.y), pair(piece.z), pair(piece.w)};
}

} // namespace flashrt
