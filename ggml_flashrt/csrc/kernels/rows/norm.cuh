// RMS norm. Who holds which values, and so the order of the sum, is the caller's choice.
#pragma once

#include "kernels/rows/stock_math.cuh"

namespace flashrt {

__device__ __forceinline__ float sum_of_squares(float4 v) {
    return fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.x, v.x, v.y * v.y)));
}

// What a row of `count` values is multiplied by, from the sums of the squares of its `kParts` parts.
template <int kParts, int kStride = 1>
__device__ __forceinline__ float norm_factor(const float * parts, int count, float eps) {
    float squares;
    if constexpr (kParts == 32 && kStride == 1) {
        squares = lane_sum(parts[threadIdx.x % 32]);
    } else {
        squares = tree_sum<kParts, kStride>(parts);
    }
    return rsqrtf(fmaf(squares, reciprocal(float(count)), eps));
}

// The same for a row that one warp holds. A lane has squares for each of `kParts` parts.
template <int kParts>
__device__ __forceinline__ float warp_norm_factor(float (&squares)[kParts], int count, float eps) {
    if constexpr (kParts == 8) {
        // The same sums with a third of the shuffles: at each step of the butterflies, a lane keeps half of its parts.
#pragma unroll
        for (int kept = 4; kept > 0; kept /= 2) {
            const bool upper = threadIdx.x & 4 * kept;
#pragma unroll
            for (int i = 0; i < kept; ++i) {
                const float first = squares[i], second = squares[i + kept];
                squares[i] = (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, 4 * kept);
            }
        }
        float total = lane_sum<4>(squares[0]);
#pragma unroll
        for (int apart = 16; apart >= 4; apart /= 2) {
            total += __shfl_xor_sync(kAllLanes, total, apart);
        }
        return norm_factor<1>(&total, count, eps);
    } else {
#pragma unroll
        for (float & part : squares) {
            part = lane_sum(part);
        }
        return norm_factor<kParts>(squares, count, eps);
    }
}

// The same for a row that the block's first `kThreads` hold, each with every kThreads-th quad. A thread stands for
// `kRoles` of stock's, which take its quads in turn. `warp_squares` is shared memory.
template <int kThreads, int kRoles, int kQuads>
__device__ __forceinline__ float block_norm_factor(const float4 (&quads)[kQuads], float * warp_squares, int count,
                                                   float eps) {
#pragma unroll
    for (int role = 0; role < kRoles; ++role) {
        float squares = 0.0f;
#pragma unroll
        for (int i = role; i < kQuads; i += kRoles) {
            squares += sum_of_squares(quads[i]);
        }
        squares = lane_sum(squares);
        if (threadIdx.x % 32 == 0) {
            warp_squares[(role * kThreads + threadIdx.x) / 32] = squares;
        }
    }
    barrier_of<kThreads>();
    return norm_factor<kRoles * kThreads / 32>(warp_squares, count, eps);
}

} // namespace flashrt
