// cuda_fp16.h, cuda_bf16.h and cuda_fp8.h.
#pragma once

#include "emulator/language.h"

struct half {
    _Float16 value;

    half() = default;
    half(double x) : value(x) {}
    operator float() const { return value; }
};

struct nv_bfloat16 {
    uint16_t bits;

    nv_bfloat16() = default;
    nv_bfloat16(float x) {
        const uint32_t whole = __float_as_uint(x);
        bits = x != x ? 0x7fff : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
    }
    operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

template <typename T>
struct alignas(4) Pair {
    T x, y;

    Pair() = default;
    Pair(T x, T y) : x(x), y(y) {}
};

using half2 = Pair<half>;
using nv_bfloat162 = Pair<nv_bfloat16>;

template <typename T>
Pair<T> narrow_pair(float first, float second) {
    return {first, second};
}

template <typename T>
Pair<T> narrow_pair(float2 pair) {
    return {pair.x, pair.y};
}

template <typename T>
Pair<T> narrow_pair(float both) {
    return {both, both};
}

template <typename T>
float2 widen_pair(Pair<T> pair) {
    return {pair.x, pair.y};
}

#define __float2half(x) ::half(float(x))
#define __float2bfloat16(x) nv_bfloat16(x)
#define __half2float(x) float(x)
#define __ushort_as_half emulator::as<::half, uint16_t>
#define __floats2half2_rn narrow_pair<::half>
#define __float22half2_rn narrow_pair<::half>
#define __float2half2_rn narrow_pair<::half>
#define __half2half2 narrow_pair<::half>
#define __floats2bfloat162_rn narrow_pair<nv_bfloat16>
#define __float22bfloat162_rn narrow_pair<nv_bfloat16>
#define __float2bfloat162_rn narrow_pair<nv_bfloat16>
#define __half22float2 widen_pair<::half>
#define __bfloat1622float2 widen_pair<nv_bfloat16>
#define __low2float(...) float((__VA_ARGS__).x)
#define __high2float(...) float((__VA_ARGS__).y)
#define __low2bfloat162(...) narrow_pair<nv_bfloat16>((__VA_ARGS__).x)
#define __high2bfloat162(...) narrow_pair<nv_bfloat16>((__VA_ARGS__).y)
#define __hmul_rn(a, b) ::half(float(a) * float(b))
#define __hmul2_rn __hmul2

template <typename T>
Pair<T> __hfma2(Pair<T> a, Pair<T> b, Pair<T> c) {
    return {T(double(a.x) * double(b.x) + double(c.x)), T(double(a.y) * double(b.y) + double(c.y))};
}

template <typename T>
Pair<T> __hmul2(Pair<T> a, Pair<T> b) {
    return __hfma2(a, b, narrow_pair<T>(-0.0f));
}

template <typename T>
Pair<T> __hsub2(Pair<T> a, Pair<T> b) {
    return __hfma2(b, narrow_pair<T>(-1.0f), a);
}

template <typename T>
unsigned __hne2_mask(Pair<T> a, Pair<T> b) {
    return (islessgreater(float(a.x), float(b.x)) ? 0xffffu : 0) |
           (islessgreater(float(a.y), float(b.y)) ? ~0xffffu : 0);
}

enum { __NV_E4M3, __NV_SATFINITE };

inline half2 __nv_cvt_fp8x2_to_halfraw2(uint16_t pair, int) {
    return {emulator::from_e4m3(pair), emulator::from_e4m3(pair >> 8)};
}

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, int, int) {
    return emulator::to_e4m3(pair.x) | emulator::to_e4m3(pair.y) << 8;
}
