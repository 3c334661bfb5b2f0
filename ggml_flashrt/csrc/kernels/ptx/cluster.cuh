// Blocks that run together and send values to each other's shared memory. Only Hopper's kernels are launched so.
#pragma once

#include "kernels/ptx/instructions.cuh"

namespace flashrt::cluster {

// Says that this block runs, and that the barriers that this thread has made can be used. All threads call this.
__device__ __forceinline__ void announce() {
#if __CUDA_ARCH__ == 900
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

// Waits until all blocks have announced themselves.
__device__ __forceinline__ void await_others() {
#if __CUDA_ARCH__ == 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// The address of the same place in another block's shared memory.
__device__ __forceinline__ uint32_t in_block(const void * shared, [[maybe_unused]] uint32_t block) {
    uint32_t address = shared_address(shared);
#if __CUDA_ARCH__ == 900
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
#endif
    return address;
}

// Stores a value, and reports its bytes to a barrier of the same block. That takes half as long as a fence.
__device__ __forceinline__ void send([[maybe_unused]] uint32_t address, [[maybe_unused]] float value,
                                     [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ == 900
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(address), "f"(value),
                 "r"(barrier)
                 : "memory");
#endif
}

__device__ __forceinline__ void send([[maybe_unused]] uint32_t address, [[maybe_unused]] float4 values,
                                     [[maybe_unused]] uint32_t barrier) {
#if __CUDA_ARCH__ == 900
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
        : "memory");
#endif
}

} // namespace flashrt::cluster
