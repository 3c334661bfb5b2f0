// Staging values that a kernel holds. An index counts the values of all rows.
#pragma once

#include "core/launch.cuh"
#include "kernels/matmul/fp8_rounding.cuh"
#include "kernels/matmul/staged.h"
#include "kernels/matmul/staging.cuh"
#include "kernels/rows/norm.cuh"

namespace flashrt::batched {

template <typename Args>
constexpr bool kStages = false;

template <typename Maker>
constexpr bool kStages<Staged<Maker>> = true;

__device__ __forceinline__ void stage_quad(const Staging & to, uint32_t index, float4 v) {
    const uint32_t row = index / to.width, column = index - row * to.width;
    Bf16 * const staged = to.staged + size_t(row) * staged_width(to.width);
    if (to.fp8.inverse) {
        fp8::Rounder round(to.fp8);
        fp8::store_quad(reinterpret_cast<uint8_t *>(to.staged) + (index - column), column, v, round);
    } else if (to.in_order) {
        store_in_order(staged, column, v);
    } else {
        store_staged(staged, column, v, to.wide);
    }
    if (to.normed) {
        *reinterpret_cast<float4 *>(to.normed + index) = v;
    }
}

// Before the wait. These kernels are small and brief, so the matmul's weights need the head start.
__device__ __forceinline__ void begin_staging(const Staging & to) {
    pdl_release();
    for (const float * row : {to.norm.weight, to.shift.bias}) {
        if (row && 32 * threadIdx.x < to.width) {
            prefetch(row + 32 * threadIdx.x);
        }
    }
}

// The sum of the block's row, or of its squares, in the order of `stage_row`.
template <int kQuads>
__device__ __forceinline__ float row_total(const float4 (&values)[kQuads], int quads, bool squared) {
    constexpr int kWarps = StageArgs::kRowThreads / 32;
    __shared__ float parts[kQuads * Staging::kMostThreads], warp_sums[kWarps];
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
        const float4 v = values[i];
        parts[threadIdx.x + i * Staging::kMostThreads] = squared ? sum_of_squares(v) : (v.x + v.y) + (v.z + v.w);
    }
    __syncthreads();
#pragma unroll 1
    for (int warp = warp_index(); warp < kWarps; warp += blockDim.x / 32) {
        float sum = 0.0f;
        for (int quad = 32 * warp + threadIdx.x % 32; quad < quads; quad += 32 * kWarps) {
            sum += parts[quad];
        }
        if (sum = lane_sum(sum); threadIdx.x % 32 == 0) {
            warp_sums[warp] = sum;
        }
    }
    __syncthreads();
    return tree_sum<kWarps>(warp_sums);
}

// All threads call this. With a norm, a thread holds every kMostThreads-th quad of the row.
template <int kQuads>
__device__ __forceinline__ void stage_held(const Staging & to, float4 (&values)[kQuads],
                                           const uint32_t (&indices)[kQuads], const bool (&present)[kQuads]) {
    if (to.norm.weight) {
        float4 weights[kQuads], biases[kQuads];
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            const int quad = present[i] ? threadIdx.x + i * Staging::kMostThreads : 0;
            weights[i] = reinterpret_cast<const float4 *>(to.norm.weight)[quad];
            biases[i] = to.shift.bias ? reinterpret_cast<const float4 *>(to.shift.bias)[quad] : float4{};
        }
        if (to.shift.centers) {
            const float total = row_total(values, to.width / 4, false);
#pragma unroll
            for (float4 & v : values) {
                v = apply(Affine{1.0f, -total * reciprocal(to.width)}, v);
            }
        }
        const float squares = row_total(values, to.width / 4, true);
        const float factor = norm_factor<1>(&squares, to.width, to.norm.eps);
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            values[i] = values[i] * factor * weights[i];
            values[i] = to.shift.bias ? values[i] + biases[i] : values[i];
        }
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
        if (present[i]) {
            stage_quad(to, indices[i], values[i]);
        }
    }
}

// For a maker whose `make_quad(args, row, quad)` stores a quad and returns it.
template <typename Maker>
static __global__ void __launch_bounds__(Staging::kMostThreads)
    make_and_stage(const __grid_constant__ Staged<Maker> args) {
    const Staging & to = args.staging;
    begin_staging(to);
    pdl_wait();
    float4 values[2];
    uint32_t indices[2];
    bool present[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int quad = blockIdx.y * blockDim.x + threadIdx.x + i * Staging::kMostThreads;
        present[i] = 4 * quad < to.width && (i == 0 || to.norm.weight);
        indices[i] = blockIdx.x * to.width + 4 * quad;
        values[i] = present[i] ? make_quad(args, blockIdx.x, quad) : float4{};
    }
    stage_held(to, values, indices, present);
}

} // namespace flashrt::batched
