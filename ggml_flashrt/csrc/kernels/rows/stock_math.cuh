// Scalar steps with the roundings of stock's machine code. The overlay is compiled without FMA contraction, so a
// product and a sum fuse only where fmaf says so.
#pragma once

#include "kernels/ptx/instructions.cuh"
#include "plan/heads.h"

namespace flashrt {

// The XOR butterfly over `kLanes` neighbours, widest step first.
template <int kLanes = 32>
__device__ __forceinline__ float lane_sum(float x) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) {
        x += __shfl_xor_sync(kAllLanes, x, step);
    }
    return x;
}

template <int kLanes = 32>
__device__ __forceinline__ float lane_max(float x) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2) {
        x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, step));
    }
    return x;
}

// The same over the warp, in one step. Negative floats sort as integers once their other bits are flipped.
__device__ __forceinline__ float warp_max(float x) {
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    return __int_as_float(flip(__reduce_max_sync(kAllLanes, flip(__float_as_int(x)))));
}

// What lane_sum gives for `kCount` values and zeros in the other lanes, without a shuffle.
template <int kCount, int kStride = 1>
__device__ __forceinline__ float tree_sum(const float * values) {
    if constexpr (kCount == 1) {
        return *values;
    } else {
        return tree_sum<kCount / 2, 2 * kStride>(values) + tree_sum<kCount / 2, 2 * kStride>(values + kStride);
    }
}

__device__ __forceinline__ float largest_magnitude(float4 v) {
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

__device__ __forceinline__ float4 operator*(float4 v, float s) {
    return {v.x * s, v.y * s, v.z * s, v.w * s};
}

__device__ __forceinline__ float4 operator*(float4 a, float4 b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float sigmoid(float x) {
    return reciprocal(1.0f + __expf(-x));
}

// One stage of Hadamard's transform, between lanes that lie `apart`.
__device__ __forceinline__ float rotate_lanes(float x, int apart) {
    return __shfl_xor_sync(kAllLanes, x, apart) + (threadIdx.x & apart ? -x : x);
}

__device__ __forceinline__ float apply(const Affine & affine, float x) {
    return fmaf(x, affine.factor, affine.offset);
}

__device__ __forceinline__ float4 apply(const Affine & affine, float4 x) {
    return {apply(affine, x.x), apply(affine, x.y), apply(affine, x.z), apply(affine, x.w)};
}

__device__ __forceinline__ float rescale_factor(const Rescale & rescale, float amax) {
    const float log2 = ceilf(apply(rescale.to_log2, __logf(apply(rescale.to_ratio, amax))));
    return __expf(apply(rescale.to_exponent, fminf(fmaxf(log2, rescale.least), rescale.most)));
}

// Cosine and sine of pair `pair`'s angle, with YaRN's ramp and gain.
__device__ __forceinline__ float2 rope_rotation(const Rope & rope, int position, int pair) {
    float base = float(position) * exp2f(float(pair) * __log2f(rope.theta_scale));
    if (rope.freq_factors) {
        base *= reciprocal(rope.freq_factors[pair]);
    }
    float theta = base * rope.freq_scale;
    float gain = rope.attn_factor;
    if (rope.ext_factor != 0.0f) {
        const float along = (float(pair) - rope.ramp[0]) * reciprocal(fmaxf(rope.ramp[1] - rope.ramp[0], 0.001f));
        const float mix = (1.0f - __saturatef(along)) * rope.ext_factor;
        theta = fmaf(base, mix, theta * (1.0f - mix));
        gain *= fmaf(__logf(reciprocal(rope.freq_scale)), 0.1f, 1.0f);
    }
    return {__cosf(theta) * gain, __sinf(theta) * gain};
}

} // namespace flashrt
