// Blocks that run together and reach each other's shared memory. Only Hopper's kernels are launched so.
#pragma once

#include <cstdint>

namespace flashrt::cluster {

// Arrives at the cluster's barrier, to say only that this block runs. All threads call this.
__device__ __forceinline__ void announce() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive.relaxed;");
#endif
}

// Arrives after this thread's stores.
__device__ __forceinline__ void publish() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
}

__device__ __forceinline__ void await() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// The same place in another block's shared memory.
template <typename T>
__device__ __forceinline__ T * in_block(T * shared, [[maybe_unused]] uint32_t block) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
#endif
    return shared;
}

} // namespace flashrt::cluster
