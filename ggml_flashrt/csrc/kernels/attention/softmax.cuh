// The running softmax of stock's attention kernels.
#pragma once

#include <cuda_fp16.h>

#include <cfloat>

#include "kernels/rows/stock_math.cuh"

namespace flashrt {

constexpr float kNoScore = -FLT_MAX / 2;
constexpr float kHeadroom = 3.0f * 0.6931f; // what stock adds to the largest score

// Its MMA kernel drops what would be scaled by less than exp(-20).
__device__ __forceinline__ float fade(float difference) {
    return difference >= -20.0f ? __expf(difference) : 0.0f;
}

// Returns what earlier sums are to be scaled by.
__device__ __forceinline__ float raise_top(float & top, float score) {
    const float before = top;
    top = fmaxf(before, score);
    return fade(before - top);
}

// That kernel rounds a query and its scale to F16 before it multiplies them.
__device__ __forceinline__ half scaled_query(float x, float scale) {
    return __hmul_rn(__float2half(x), __float2half(scale));
}

__device__ __forceinline__ uint32_t scale_pair(uint32_t pair, float first, float second) {
    return bit_cast<uint32_t>(__hmul2_rn(bit_cast<half2>(pair), __floats2half2_rn(first, second)));
}

} // namespace flashrt
