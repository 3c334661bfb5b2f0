// What CUDA C++ adds to C++, as far as the kernels use it. Its fast functions are the precise ones here.
#pragma once

#include <math.h>

#include <cstring>
#include <type_traits>
#include <utility>

#include "emulator/instructions.h"
#include "emulator/threads.h"

#define __CUDACC__
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

template <typename T>
struct alignas(2 * sizeof(T)) Vector2 {
    T x, y;
};

template <typename T>
struct alignas(4 * sizeof(T)) Vector4 {
    T x, y, z, w;
};

using float2 = Vector2<float>;
using float4 = Vector4<float>;
using int2 = Vector2<int>;
using int4 = Vector4<int>;
using uint2 = Vector2<unsigned>;
using uint4 = Vector4<unsigned>;

template <typename A, typename B, typename Both = std::common_type_t<A, B>>
constexpr Both min(A a, B b) {
    return Both(a) < Both(b) ? a : b;
}

template <typename A, typename B, typename Both = std::common_type_t<A, B>>
constexpr Both max(A a, B b) {
    return Both(a) > Both(b) ? a : b;
}

#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __float_as_int emulator::as<int, float>
#define __float_as_uint emulator::as<unsigned, float>
#define __int_as_float emulator::as<float, int>
#define __uint_as_float emulator::as<float, unsigned>
#define __ldcg(...) (*(__VA_ARGS__))
#define __ldcs __ldcg
#define __threadfence()
#define __nanosleep(time)

template <typename T>
void __stcs(T * to, T value) {
    *to = value;
}

inline float rsqrtf(float x) {
    return 1 / sqrtf(x);
}

inline float __saturatef(float x) {
    return fminf(fmaxf(x, 0), 1);
}

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) {
        sum += int8_t(a >> shift) * int8_t(b >> shift);
    }
    return sum;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    return emulator::permute_bytes(low, high, selectors & 0x7777);
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> shift % 32;
}

inline size_t __cvta_generic_to_shared(const void * shared) {
    return static_cast<const char *>(shared) - emulator::shared_memory();
}

template <typename T, typename Step>
T atomicAdd(T * at, Step step) {
    return std::exchange(*at, *at + step);
}

template <typename T>
T atomicMax(T * at, T value) {
    return std::exchange(*at, max(*at, value));
}

inline unsigned atomicInc(unsigned * at, unsigned last) {
    return std::exchange(*at, *at >= last ? 0 : *at + 1);
}

inline int __syncthreads_count(bool vote) {
    return emulator::meet(0, 0, vote);
}

#define __syncthreads_or(vote) (__syncthreads_count(vote) != 0)
#define __syncthreads() __syncthreads_count(false)
#define __syncwarp() emulator::exchange({})

// Warp functions must name all lanes.
template <typename T>
auto __shfl_sync(unsigned, T value, int lane, int width = 32) {
    using Word = decltype(+value);
    const emulator::Words * all = emulator::exchange({emulator::as<uint32_t, Word>(value)});
    return emulator::as<Word>(all[threadIdx.x % 32 / width * width + (lane & (width - 1))].of[0]);
}

template <typename T>
auto __shfl_xor_sync(unsigned lanes, T value, int apart) {
    return __shfl_sync(lanes, value, threadIdx.x ^ apart);
}

template <typename T>
auto __shfl_down_sync(unsigned lanes, T value, int apart, unsigned width = 32) {
    return __shfl_sync(lanes, value, threadIdx.x % width + apart < width ? threadIdx.x + apart : threadIdx.x, width);
}

template <typename T>
auto __shfl_up_sync(unsigned lanes, T value, int apart, unsigned width = 32) {
    return __shfl_down_sync(lanes, value, -apart, width);
}

template <typename T, typename Join>
T reduce_lanes(T value, Join join) {
    const emulator::Words * all = emulator::exchange({uint32_t(value)});
    for (int lane = 0; lane < 32; ++lane) {
        value = join(value, T(all[lane].of[0]));
    }
    return value;
}

#define __reduce_max_sync(lanes, ...) reduce_lanes(__VA_ARGS__, [](auto a, auto b) { return max(a, b); })
#define __reduce_min_sync(lanes, ...) reduce_lanes(__VA_ARGS__, [](auto a, auto b) { return min(a, b); })
#define __reduce_or_sync(lanes, ...) reduce_lanes<unsigned>(__VA_ARGS__, std::bit_or())
#define __ballot_sync(lanes, ...) __reduce_or_sync(lanes, unsigned(bool(__VA_ARGS__)) << threadIdx.x % 32)
#define __any_sync(lanes, ...) (__ballot_sync(lanes, __VA_ARGS__) != 0)
