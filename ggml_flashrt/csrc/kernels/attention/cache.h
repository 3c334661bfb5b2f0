// The caches that kernels can read and write: their types and head sizes. cache_types.cuh has each type's arithmetic.
#pragma once

#include <type_traits>

#include "plan/attention.h"
#ifdef __CUDACC__
#include <cuda_fp16.h>

#include "kernels/ptx/instructions.cuh"
#endif

namespace flashrt {

constexpr bool is_cache_type(CacheType type) {
    return type == GGML_TYPE_F16 || type == GGML_TYPE_BF16 || type == GGML_TYPE_Q8_0 || type == GGML_TYPE_Q4_0;
}

// Of 32 values.
constexpr int cache_block_bytes(CacheType type) {
    return type == GGML_TYPE_Q8_0 ? 34 : type == GGML_TYPE_Q4_0 ? 18 : 64;
}

// Calls `use` with the head size as a constant. False if it is not a power of two from 64 to kMost.
template <int kMost = kMaxHeadSize, typename Use>
constexpr bool with_head_size(int size, Use && use) {
    if constexpr (kMost >= 64) {
        return size == kMost ? (use(std::integral_constant<int, kMost>()), true) : with_head_size<kMost / 2>(size, use);
    } else {
        return false;
    }
}

// All that the leanest kernels take.
constexpr bool is_plain_attention(const AttentionPlan & plan) {
    return plan.k.type == GGML_TYPE_F16 && plan.v.type == GGML_TYPE_F16 && !plan.cap &&
           with_head_size<128>(plan.head_size, [](auto) {});
}

#ifdef __CUDACC__
// One thread's piece of every cell of one head, which is eight values of an F16 cache. Its copies are asynchronous.
class CacheReader {
public:
    __device__ __forceinline__ CacheReader(const KvCache & cache, int sequence, int kv_head, int piece,
                                           int piece_bytes = 16)
        : first_(cache.data + sequence * cache.sequence_stride + kv_head * cache.head_stride + piece_bytes * piece),
          stride_(cache.cell_stride) {}

    // `further` counts pieces past the thread's own.
    __device__ __forceinline__ void copy(void * shared, uint32_t cell, int further = 0) const {
        copy_async(shared, first_ + size_t(cell) * stride_ + 16 * further);
    }

    __device__ __forceinline__ void read_ahead(uint32_t cell, int further_bytes) const {
        prefetch(first_ + size_t(cell) * stride_ + further_bytes);
    }

    // Every eighth piece from the thread's own, of which there are `left` in all. Zeros for a negative cell.
    template <int kBytes, int kMost>
    __device__ __forceinline__ void copy_or_zero(void * shared, int cell, int left, Eviction eviction) const {
        const uint32_t to = unsplit_address(shared);
        const char * const from = first_ + size_t(uint32_t(max(cell, 0))) * stride_;
#pragma unroll
        for (int further = 0; further < kMost; further += 8) {
            if (further < left) {
                copy_or_zero_async<kBytes>(to + kBytes * further, from + kBytes * further, cell >= 0, eviction);
            }
        }
    }

private:
    const char * first_;
    uint32_t stride_;
};

// The cell that a column of a sequence's mask stands for. A hidden column may have any.
__device__ __forceinline__ int cell_of(const AttentionPlan & plan, int sequence, int column) {
    return plan.rows ? max(plan.rows[size_t(sequence) * plan.cells + column], 0) : column;
}

// Stores a value of a token's row, as F32 or in an F16 cache.
__device__ __forceinline__ void store_plain_value(bool cached, void * row, int index, float value) {
    if (cached) {
        static_cast<half *>(row)[index] = __float2half(value);
    } else {
        static_cast<float *>(row)[index] = value;
    }
}
#endif

} // namespace flashrt
