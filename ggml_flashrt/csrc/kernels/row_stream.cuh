// Streams pairs of weight rows through shared memory, a pair for each warp at a time, with no block-wide barrier.
#pragma once

#include <algorithm>

#include "kernels/row_sum.cuh"

namespace flashrt::one_token {

// Pairs are dealt to blocks first, so that every SM gets the same number.
struct StreamShape {
    int blocks, warps;

    StreamShape(int pairs, int most_blocks)
        : blocks(std::min(pairs, most_blocks)), warps(std::min(kWarps, ceil_div(pairs, blocks))) {}
};

// `locate(pair)` gives the row of the calling lane's half warp.
template <typename Locate>
class RowStream {
public:
    __device__ RowStream(int pairs, int row_blocks, char * rings, Locate locate)
        : locate_(locate), pairs_(pairs), row_blocks_(row_blocks), segments_(ceil_div(row_blocks, kSegmentBlocks)),
          ring_(rings + threadIdx.x / 16 * (kRingDepth * kRingSlotBytes)), next_pair_(first_pair()) {
        static_assert(kRingDepth * kRingSlotBytes % 128 == 64, "the two half warps must use different banks");
    }

    // Starts as many loads as the ring holds, from pairs below `limit`.
    __device__ __forceinline__ void fill(int limit) {
#pragma unroll 1
        for (; filled_ < kRingDepth && next_pair_ < limit; ++filled_) {
            request(filled_);
        }
    }

    // For each pair: state = begin(pair), which should start its loads, then end(pair, state, sum).
    // `fill` must have been given all pairs.
    template <typename Begin, typename End>
    __device__ __forceinline__ void run(const Q8Block * input, Begin begin, End end) {
        for (; filled_ < kRingDepth; ++filled_) {
            commit_copies();
        }
        const int lane = threadIdx.x % 16;
        int slot = 0;
#pragma unroll 1
        for (int pair = first_pair(); pair < pairs_; pair += stride()) {
            const auto state = begin(pair);
            const char * mine = ring_ + lane * kBlockBytes + (row_blocks_ % 4 ? misalignment(locate_(pair)) : 0);
            RowSum sum;
            SegmentOrder order;
#pragma unroll 1
            do {
                await_copies<kRingDepth - 1>();
                __syncwarp();
                const int block = order.segment * kSegmentBlocks + lane;
                if (block < row_blocks_) {
                    sum.add(mine + slot * kRingSlotBytes, input[block]);
                }
                if (order.ends_warp(segments_)) {
                    sum.end_warp();
                }
                __syncwarp();
                if (next_pair_ < pairs_) {
                    request(slot);
                } else {
                    commit_copies();
                }
                slot = (slot + 1) % kRingDepth;
            } while (order.advance(segments_));
            end(pair, state, sum.finish<16>());
        }
    }

private:
    static __device__ int first_pair() { return warp_index() * gridDim.x + blockIdx.x; }

    static __device__ int stride() { return kWarps * gridDim.x; }

    static __device__ int misalignment(const uint8_t * row) { return reinterpret_cast<uintptr_t>(row) % 16; }

    __device__ __forceinline__ void request(int slot) {
        if (next_.segment == 0) {
            next_row_ = locate_(next_pair_);
        }
        const int skip = misalignment(next_row_);
        const int at = threadIdx.x % 16 * 16;
        const int bytes = skip + min(kSegmentBlocks, row_blocks_ - next_.segment * kSegmentBlocks) * kBlockBytes;
        const uint8_t * from = next_row_ + (next_.segment * kSegmentBytes - skip + at);
        char * to = ring_ + slot * kRingSlotBytes + at;
#pragma unroll
        for (int step = 0; step < kRingSlotBytes; step += 256) {
            if (at + step < bytes) {
                copy_async(to + step, from + step);
            }
        }
        commit_copies();
        if (!next_.advance(segments_)) {
            next_pair_ += stride();
        }
    }

    Locate locate_;
    int pairs_, row_blocks_, segments_;
    char * ring_;
    int filled_ = 0;
    int next_pair_;
    SegmentOrder next_;
    const uint8_t * next_row_ = nullptr;
};

// A row's scale and bias, loaded while its weights are still on their way.
struct RowTerms {
    float scale, bias;

    __device__ RowTerms(const Matrix & matrix, int expert, int row)
        : scale(matrix.scale ? matrix.scale[expert] : 1.0f),
          bias(matrix.bias ? matrix.bias[expert * matrix.rows + row] : 0.0f) {}
};

__device__ __forceinline__ const uint8_t * row_of(const Matrix & matrix, int expert, int row) {
    return matrix.data + size_t(uint32_t(expert * matrix.rows + row)) * uint32_t(matrix.row_bytes());
}

} // namespace flashrt::one_token
