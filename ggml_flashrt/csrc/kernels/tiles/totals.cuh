// Dot products of a tile of weight rows in shared memory, summed in stock's order.
//
// All threads first find, block by block, the totals of stock's two threads. Four lanes then add up each row.
#pragma once

#include "kernels/matvec/input.cuh"
#include "kernels/ptx/transfer.cuh"
#include "kernels/rows/epilogue.cuh"
#include "kernels/tiles/tiles.h"

namespace flashrt::tiles {

using Formats = formats::List<TileFormat>;
using formats::QuantBlock;

// Neighbouring lanes take neighbouring blocks, with no bank conflicts.
__device__ __forceinline__ float2 block_totals(const char * tile, int block, const QuantBlock & input) {
    float sums[4] = {-0.0f, -0.0f};
    TileFormat::dot({tile + block * kBlockBytes, reinterpret_cast<const char *>(&input), false}, 0, sums);
    return {sums[0], sums[1]};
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

// Neighbouring groups of lanes hold a gate row's sum and its up row's. The first of them gets the result.
__device__ __forceinline__ float activated(const Activation & activation, float sum, const Terms & terms) {
    const float gate = terms.fused(sum);
    return Activator(activation).like_stock(gate, __shfl_down_sync(kAllLanes, gate, kRowLanes));
}

__device__ __forceinline__ Terms terms_of(const Weights & weights, int expert, int row) {
    return {Terms::scale_of(weights, expert), Terms::bias_of(weights, expert, row)};
}

} // namespace flashrt::tiles
