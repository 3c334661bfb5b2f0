// Dot products of a tile of weight rows in shared memory, summed in stock's order.
//
// Stock's thread t of 128 sums the 32-value chunks t, t + 128, ...; its four warps add up lane by lane; a butterfly
// ends. Here all threads first find the chunks' totals, block by block. Four lanes then add up each row.
#pragma once

#include "kernels/formats/nvfp4.h"
#include "kernels/matvec/matvec.h"
#include "kernels/rows/stock_math.cuh"

namespace flashrt::one_token {

// The totals of a weight block's two chunks. Neighbouring lanes take neighbouring blocks, with no bank conflicts.
__device__ __forceinline__ float2 block_totals(const char * tile, int block, const Q8Block & input) {
    const uint32_t * words = reinterpret_cast<const uint32_t *>(tile + block * kBlockBytes);
    const int4 * quants = reinterpret_cast<const int4 *>(input.quants);
    const float4 scales = decode_scales(words[0]);
    const float2 steps = *reinterpret_cast<const float2 *>(input.scales);
    const auto dot = [&](int g) { return float(group_dot(words[1 + 2 * g], words[2 + 2 * g], quants[g])); };
    return {fmaf(scales.y * steps.x, dot(1), scales.x * steps.x * dot(0)),
            fmaf(scales.w * steps.y, dot(3), scales.z * steps.y * dot(2))};
}

// The place in its row of each block that a thread takes, without a division after the first.
class RowPlace {
public:
    __device__ explicit RowPlace(int row_blocks)
        : blocks_(row_blocks), step_(kThreads % row_blocks), place_(threadIdx.x % row_blocks) {}

    __device__ int next() {
        const int place = place_;
        place_ += step_;
        place_ -= place_ >= blocks_ ? blocks_ : 0;
        return place;
    }

private:
    int blocks_, step_, place_;
};

// The whole warp calls this, with a row for each kRowLanes lanes. A row of no blocks gives zero.
__device__ __forceinline__ float row_sum(const float2 * totals, int blocks) {
    // A block stands for two neighbouring threads of stock's, so one of its warps spans 16 blocks.
    const int lane = threadIdx.x % kRowLanes;
    const auto add = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
    const auto load = [&](int block) { return block < blocks ? totals[block] : float2{}; };
    float2 sums[4] = {};
    if (blocks <= 64) {
#pragma unroll 2
        for (int first = lane; first < blocks; first += 16) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                sums[i] = add(sums[i], load(first + 4 * i));
            }
        }
    } else {
#pragma unroll 1
        for (int warp = 0; warp < 4; ++warp) {
            float2 threads[4] = {};
#pragma unroll 1
            for (int first = 16 * warp + lane; first < blocks; first += 64) {
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    threads[i] = add(threads[i], load(first + 4 * i));
                }
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                sums[i] = add(sums[i], threads[i]);
            }
        }
    }
    const float2 sum = add(add(sums[0], sums[2]), add(sums[1], sums[3]));
    return lane_sum<kRowLanes>(sum.x) + lane_sum<kRowLanes>(sum.y);
}

// A row's scale and bias, to be loaded well before they are needed.
struct RowTerms {
    float scale = 1.0f, bias = 0.0f;

    RowTerms() = default;

    __device__ RowTerms(const Matrix & matrix, int expert, int row)
        : scale(matrix.scale ? matrix.scale[expert] : 1.0f),
          bias(matrix.bias ? matrix.bias[expert * matrix.rows + row] : 0.0f) {}
};

// Neighbouring groups of lanes hold a gate row's sum and its up row's. The first of them gets the result.
__device__ __forceinline__ float gated(float sum, const RowTerms & terms) {
    const float gate = fmaf(sum, terms.scale, terms.bias);
    return swiglu(gate, __shfl_down_sync(kAllLanes, gate, kRowLanes));
}

} // namespace flashrt::one_token
