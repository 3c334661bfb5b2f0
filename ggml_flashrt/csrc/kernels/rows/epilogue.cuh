// From a product's sum to its output: scale and bias, then an activation or the merge into the residual.
#pragma once

#include "kernels/rows/activation.cuh"
#include "plan/weights.h"

namespace flashrt {

// A row's scale and bias, to be loaded well before they are needed.
struct Terms {
    float scale, bias;

    static __device__ __forceinline__ float scale_of(const Weights & weights, int expert) {
        return weights.scale ? weights.scale[expert] : 1.0f;
    }

    static __device__ __forceinline__ float bias_of(const Weights & weights, int expert, int row) {
        return weights.bias ? weights.bias[expert * weights.rows + row] : 0.0f;
    }

    __device__ __forceinline__ float fused(float sum) const { return fmaf(sum, scale, bias); }

    // Stock rounds a lone product's scaled sum before it adds a bias.
    __device__ __forceinline__ float in_turn(float sum) const { return fmaf(sum, scale, 0.0f) + bias; }
};

// `residual` is the caller's early load from `merge.residual`.
__device__ __forceinline__ float apply(const Merge & merge, float x, float residual) {
    x = merge.scaled ? apply(merge.affine, x) : x;
    return merge.residual ? x + residual : x;
}

__device__ __forceinline__ float4 apply(const Merge & merge, float4 x, float4 residual) {
    return {apply(merge, x.x, residual.x), apply(merge, x.y, residual.y), apply(merge, x.z, residual.z),
            apply(merge, x.w, residual.w)};
}

} // namespace flashrt
