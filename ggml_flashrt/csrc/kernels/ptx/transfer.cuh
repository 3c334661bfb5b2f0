// Barriers in shared memory, and bulk copies that report to one.
#pragma once

#include "kernels/ptx/instructions.cuh"

// Where a bulk copy lands. On sm_120 and sm_121 the cluster's form is a slow call into the driver, which reserves
// gigabytes. The block's form came with CUDA 12.8, as did those GPUs.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define FRT_OWN_SHARED "shared::cta"
#else
#define FRT_OWN_SHARED "shared::cluster"
#endif

namespace flashrt {

// Orders ordinary writes to shared memory before what the copy engine or the tensor cores do there.
__device__ __forceinline__ void fence_shared() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Its phase flips each time that its count of arrivals is reached.
class Barrier {
public:
    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared::cta.b64 state, [%0]; }" ::"r"(shared_address(this))
                     : "memory");
    }

    // Arrives once all of this thread's earlier copy_async calls have landed.
    __device__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // Arrives, and holds the phase open until the copy engine has reported this many more bytes. Needs Hopper.
    __device__ void arrive_expecting([[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
#endif
    }

    // Returns once the phase of this parity is over. On a new barrier, that holds for parity 1.
    __device__ void wait(uint32_t parity = 0) {
        while (!is_over(parity)) {
        }
    }

    // The same for a warp that is well ahead, so that its polling takes no issue slots from the others.
    __device__ void wait_idly(uint32_t parity) {
        while (!is_over(parity)) {
            __nanosleep(200);
        }
    }

private:
    __device__ bool is_over(uint32_t parity) {
        uint32_t over;
        asm volatile("{ .reg .pred p; mbarrier."
#if __CUDA_ARCH__ >= 900
                     "try_wait"
#else
                     "test_wait"
#endif
                     ".parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(over)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return over;
    }

    uint64_t state_;
};

// Copies from global to shared memory. A phase is over when each of `warps` warps has committed and all has landed.
// From Hopper on, a copy of any length is one instruction.
class Transfer : Barrier {
public:
    using Barrier::wait;

    // One thread calls this; others may use the transfer after a barrier.
    __device__ void init(int warps = 1) {
#if __CUDA_ARCH__ >= 900
        Barrier::init(warps);
        fence_shared();
#else
        Barrier::init(32 * warps);
#endif
    }

    // A whole warp calls this. Both addresses are aligned to 16 bytes, and `bytes` is rounded up to 16.
    __device__ void copy(void * shared, const void * global, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
        if (elected()) {
            bytes = (bytes + 15) & ~15u;
            asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                         : "memory");
            start(shared, global, bytes);
        }
#else
        copy_async(shared, global, bytes, threadIdx.x % 32, 32);
#endif
    }

    __device__ void commit() {
#if __CUDA_ARCH__ >= 900
        if (elected()) {
            arrive();
        }
#else
        arrive_after_copies();
#endif
    }

    // Both in one step. There may be no bytes.
    __device__ void copy_and_commit(void * shared, const void * global, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
        if (elected()) {
            bytes = (bytes + 15) & ~15u;
            arrive_expecting(bytes);
            if (bytes) {
                start(shared, global, bytes);
            }
        }
#else
        copy(shared, global, bytes);
        commit();
#endif
    }

private:
#if __CUDA_ARCH__ >= 900
    __device__ void start(void * shared, const void * global, uint32_t bytes) {
        asm volatile("cp.async.bulk." FRT_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], "
                     "%2, [%3], %4;" ::"r"(shared_address(shared)),
                     "l"(global), "r"(bytes), "r"(shared_address(this)), "l"(uint64_t(Eviction::first))
                     : "memory");
    }
#endif
};

} // namespace flashrt
