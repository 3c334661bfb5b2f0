// The running softmax of every attention kernel.
#pragma once

#include <cuda_fp16.h>

#include <cfloat>

#include "kernels/rows/stock_math.cuh"

namespace flashrt::attention {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kNoScore = -FLT_MAX / 2;
constexpr float kHeadroom = 3.0f * 0.6931f; // what stock adds to the largest score
constexpr float kLowGain = 2048.0f;         // keeps low halves out of F16's subnormals

// The kernels round in different ways, which each must keep.
enum class Rounding {
    stock_vector,
    stock_mma, // drops what would be scaled by less than exp(-20)
    decode,    // joins splits with no FMA
    prefill,   // keeps scores in units of log 2
};

// The largest score so far, and the sum of the weights relative to it.
template <Rounding kRounding>
struct Softmax {
    float top = kNoScore, total = 0.0f;

    static __device__ __forceinline__ float power(float x) {
        return kRounding == Rounding::prefill ? exp2f(x) : __expf(x);
    }

    // What scales sums from one largest score to one that is higher by `-difference`.
    static __device__ __forceinline__ float fade(float difference) {
        return kRounding != Rounding::stock_mma || difference >= -20.0f ? power(difference) : 0.0f;
    }

    __device__ __forceinline__ float weight(float score) const { return power(score - top); }

    // Returns what earlier sums are to be scaled by. `add` does that for the total.
    __device__ __forceinline__ float raise(float score) {
        const float before = top;
        top = fmaxf(before, score);
        return fade(before - top);
    }

    __device__ __forceinline__ void add(float kept, float weights) { total = fmaf(kept, total, weights); }

    // A sink is a score with no value. Where lanes hold parts of the total, it `counts` in only one.
    __device__ __forceinline__ float meet_sink(float sink, bool counts = true) {
        const float kept = raise(sink);
        add(kept, counts ? weight(sink) : 0.0f);
        return kept;
    }

    // What joins the sums of two splits.
    struct Blend {
        float kept, gain;

        __device__ __forceinline__ float operator()(float own, float other) const {
            return kRounding == Rounding::decode         ? own * kept + other * gain
                   : kRounding == Rounding::stock_vector ? fmaf(gain, other, own) // which finds the largest score first
                                                         : fmaf(kept, own, gain * other);
        }

        __device__ __forceinline__ float4 operator()(float4 own, float4 other) const {
            return {(*this)(own.x, other.x), (*this)(own.y, other.y), (*this)(own.z, other.z), (*this)(own.w, other.w)};
        }
    };

    // Takes in another split.
    __device__ __forceinline__ Blend merge(const Softmax & other) {
        const float kept = raise(other.top);
        const Blend blend{kept, fade(other.top - top)};
        total = blend(total, other.total);
        return blend;
    }
};

// A soft cap, if there is one. Stock takes the GPU's rough tanh.
template <bool kPrecise = false>
__device__ __forceinline__ float capped(float score, float cap) {
    return cap == 0.0f ? score : cap * (kPrecise ? fmaf(2.0f, sigmoid(2.0f * score), -1.0f) : tanhf(score));
}

// Stock's MMA kernel rounds a query and its scale to F16 before it multiplies them.
__device__ __forceinline__ half scaled_query(float x, float scale) {
    return __hmul_rn(__float2half(x), __float2half(scale));
}

__device__ __forceinline__ uint32_t pack_halves(float first, float second) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
}

// Two values of a query, scaled to units of log 2, as a high and a low half.
struct QueryPair {
    uint32_t high, low;

    __device__ __forceinline__ QueryPair(float2 raw, float scale) {
        const float2 x{raw.x * (scale * kLog2E), raw.y * (scale * kLog2E)};
        high = pack_halves(x.x, x.y);
        const float2 kept = __half22float2(bit_cast<half2>(high));
        low = pack_halves(x.x - kept.x, x.y - kept.y);
    }
};

__device__ __forceinline__ uint32_t scale_pair(uint32_t pair, float first, float second) {
    return bit_cast<uint32_t>(__hmul2_rn(bit_cast<half2>(pair), __floats2half2_rn(first, second)));
}

} // namespace flashrt::attention
