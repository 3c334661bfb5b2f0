// The caches that kernels can read and write: how each type stores a head, and the head sizes.
#pragma once

#include <type_traits>

#include "plan/attention.h"
#ifdef __CUDACC__
#include <cuda_fp16.h>

#include "kernels/ptx/instructions.cuh"
#endif

namespace flashrt {

// Attention holds a cell in shared memory as pieces of eight F16 values. A cache type supplies them.
struct F16Cache {
    static constexpr CacheType kType = GGML_TYPE_F16;

#ifdef __CUDACC__
    // One thread's piece of every cell of one head. Its copies are asynchronous.
    class Reader {
    public:
        __device__ __forceinline__ Reader(const KvCache & cache, int sequence, int kv_head, int piece)
            : first_(cache.data + sequence * cache.sequence_stride + kv_head * cache.head_stride + 16 * piece),
              stride_(cache.cell_stride) {}

        // `further` counts pieces past the thread's own.
        __device__ __forceinline__ void copy(void * shared, uint32_t cell, int further = 0) const {
            copy_async(shared, first_ + size_t(cell) * stride_ + 16 * further);
        }

        // Zeros for a negative cell.
        __device__ __forceinline__ void copy_or_zero(void * shared, int cell, Eviction eviction) const {
            copy_or_zero_async(shared, first_ + size_t(uint32_t(max(cell, 0))) * stride_, cell >= 0, eviction);
        }

    private:
        const char * first_;
        uint32_t stride_;
    };

    static __device__ __forceinline__ void store(void * row, int index, float value) {
        static_cast<half *>(row)[index] = __float2half(value);
    }
#endif
};

// Calls `use` with the type's struct. False if there is none.
template <typename Use>
constexpr bool with_cache_type(CacheType type, Use && use) {
    return type == F16Cache::kType && (use(F16Cache()), true);
}

// Calls use(type, head size as a constant). False if no attention kernel has that pair.
template <typename Use>
constexpr bool with_cache(const AttentionPlan & plan, Use && use) {
    const auto with_size = [&](auto size) {
        return plan.head_size == size && with_cache_type(plan.k.type, [&](auto type) { use(type, size); });
    };
    return plan.k.type == plan.v.type &&
           (with_size(std::integral_constant<int, 64>()) || with_size(std::integral_constant<int, 128>()));
}

#ifdef __CUDACC__
// The cell that a column of a sequence's mask stands for. A hidden column may have any.
__device__ __forceinline__ int cell_of(const AttentionPlan & plan, int sequence, int column) {
    return plan.rows ? max(plan.rows[size_t(sequence) * plan.cells + column], 0) : column;
}

// Stores a value of a token's row, as F32 or in its cache's type.
__device__ __forceinline__ void store_head_value(bool cached, CacheType type, void * row, int index, float value) {
    if (cached) {
        with_cache_type(type, [&](auto cache) { cache.store(row, index, value); });
    } else {
        static_cast<float *>(row)[index] = value;
    }
}
#endif

} // namespace flashrt
