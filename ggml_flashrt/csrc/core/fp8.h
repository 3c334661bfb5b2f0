// The arithmetic of a W8A8 product in FP8 (E4M3).
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace flashrt::fp8 {

constexpr float kLargest = 448.0f;
constexpr float kLastUnsaturated = 464.0f; // halfway to the step that E4M3 lacks; the tie goes to 448
constexpr float kSmallestNormal = 0x1p-6f;
constexpr float kSmallestScale = 1e-12f;

// The scale that maps `amax` to the largest value. This needs IEEE division, which the kernels are not compiled with.
inline float scale(float amax) {
    return fmaxf(amax / kLargest, kSmallestScale);
}

// What an operand is multiplied by before it is rounded.
inline float inverse(float scale) {
    return 1.0f / scale;
}

// What the sums of a product are multiplied by.
inline float alpha(float input_scale, float weight_scale) {
    return input_scale * weight_scale;
}

// Whether `nearest` clamps the value. It does so to infinities and NaN too.
inline bool saturates(float value) {
    return !(fabsf(value) <= kLastUnsaturated);
}

template <typename To, typename From>
inline To bit_cast(From from) {
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
}

// The nearest finite E4M3 value, with ties to even. Magnitudes are compared as integers, which puts NaN above all.
inline float nearest(float value) {
    const int32_t largest = bit_cast<int32_t>(kLargest), normal = bit_cast<int32_t>(kSmallestNormal);
    // Minimum and maximum by sign masks, because GCC turns `?:` into branches here, and then uses no vectors.
    const int32_t excess = bit_cast<int32_t>(fabsf(value)) - largest;
    const int32_t clamped = largest + (excess & (excess >> 31));
    const int32_t lack = clamped - normal;
    const int32_t exponent = (clamped - (lack & (lack >> 31))) & 0x7f800000;
    // A sum with 2^20 times the leading bit has room for only three of the mantissa's 23 bits.
    const float shifter = bit_cast<float>(exponent + (20 << 23));
    return copysignf((bit_cast<float>(clamped) + shifter) - shifter, value);
}

} // namespace flashrt::fp8
