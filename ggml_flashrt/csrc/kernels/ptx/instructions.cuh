// Single instructions that CUDA C++ does not offer, or offers only with side effects.
#pragma once

#include <cstdint>

namespace flashrt {

constexpr unsigned kAllLanes = 0xffffffffu;

// A value that all lanes share, through a shuffle, so that the compiler knows it and plans for no divergence.
__device__ __forceinline__ int uniform(int value) {
    return __shfl_sync(kAllLanes, value, 0);
}

__device__ __forceinline__ int warp_index() {
    return uniform(threadIdx.x / 32);
}

// True in one lane, always the same. Unlike a test of the lane's number, it lets operands stay uniform. Needs Hopper.
__device__ __forceinline__ bool elected() {
    uint32_t chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

// Keeps the compiler from putting off the work that makes a value, such as until after a PDL wait.
__device__ __forceinline__ void keep_here(float & value) {
    asm volatile("" : "+f"(value));
}

__device__ __forceinline__ void keep_here(uint32_t & value) {
    asm volatile("" : "+r"(value));
}

// Lets the next kernel start and fetch its weights.
__device__ __forceinline__ void pdl_release() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the previous kernel has finished and its writes are visible, then releases the next. A kernel that fills
// the GPU must not release sooner, or the next one's blocks would crowd onto whichever SMs came free first.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    pdl_release();
}

// For a kernel that may run `beside` the one before. The fence refreshes L1, as the wait does.
__device__ __forceinline__ void pdl_wait_unless(bool beside) {
    if (beside) {
        __threadfence();
        pdl_release();
    } else {
        pdl_wait();
    }
}

// Such a kernel must not end before that one, so its first block waits last.
__device__ __forceinline__ void pdl_end(bool beside) {
    if (beside && blockIdx.x == 0) {
        pdl_wait();
    }
}

// Precedes a kernel's first load of weights. Those that an earlier kernel may write must not be read ahead of the wait.
__device__ __forceinline__ void pdl_begin(bool constant_weights) {
    if (!constant_weights) {
        pdl_wait();
    }
}

// A barrier for only `kThreads` of the block's threads.
template <int kThreads>
__device__ __forceinline__ void barrier_of() {
    asm volatile("barrier.sync 2, %0;" ::"n"(kThreads) : "memory");
}

// The same for each of up to four such groups.
template <int kThreads>
__device__ __forceinline__ void barrier_of(int group) {
    asm volatile("barrier.sync %0, %1;" ::"r"(group + 2), "n"(kThreads) : "memory");
}

__device__ __forceinline__ uint32_t shared_address(const void * shared) {
    return __cvta_generic_to_shared(shared);
}

// How L2 treats what a copy brings in. What is read once for each step should not push activations and code out.
enum class Eviction : uint64_t { normal = 0x1000000000000000, first = 0x12f0000000000000 };

// Global to shared, 16 bytes, past L1 and without holding a register.
__device__ __forceinline__ void copy_async(void * shared, const void * global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// The same if it is `wanted`. For an `if`, the compiler would branch around each copy.
__device__ __forceinline__ void copy_async_if(bool wanted, uint32_t shared, const void * global) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(shared),
                 "l"(global), "r"(int(wanted))
                 : "memory");
}

// The same for 8 bytes, which go through L1.
__device__ __forceinline__ void copy_pair_async(void * shared, const void * global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

__device__ __forceinline__ void copy_word_async(void * shared, const void * global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// For a copy with a cache hint. If ptxas 13.0 can split its address into a lane's part and a uniform one, it emits an
// illegal instruction for sm_90. It does not know that threadIdx.y is zero.
__device__ __forceinline__ uint32_t unsplit_address(const void * shared) {
    return shared_address(shared) ^ threadIdx.y;
}

// 4, 8 or 16 bytes to an unsplit address, or zeros if nothing is `wanted`. Fewer than 16 go through L1.
template <int kBytes>
__device__ __forceinline__ void copy_or_zero_async(uint32_t shared, const void * global, bool wanted,
                                                   Eviction eviction) {
#define FRT_COPY(level)                                                                                                \
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %3, 0; cp.async." level                                               \
                 ".shared.global.L2::cache_hint [%0], [%1], %2, p, %4; }" ::"r"(shared),                               \
                 "l"(global), "n"(kBytes), "r"(int(wanted)), "l"(uint64_t(eviction))                                   \
                 : "memory")
    if constexpr (kBytes == 16) {
        FRT_COPY("cg");
    } else {
        FRT_COPY("ca");
    }
#undef FRT_COPY
}

// `threads` threads copy `bytes`, rounded up to 16.
__device__ __forceinline__ void copy_async(void * shared, const void * global, int bytes, int thread, int threads) {
    for (int at = 16 * thread; at < bytes; at += 16 * threads) {
        copy_async(static_cast<char *>(shared) + at, static_cast<const char *>(global) + at);
    }
}

__device__ __forceinline__ void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Returns once at most `kPending` of this thread's committed groups are in flight.
template <int kPending>
__device__ __forceinline__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A token's weights flush L2, so even a scale costs a trip to DRAM unless it is asked for early.
__device__ __forceinline__ void prefetch(const void * global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// One thread asks for a whole range, aligned to 16 bytes. Only a hint, so older GPUs skip it.
__device__ __forceinline__ void prefetch([[maybe_unused]] const void * global, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// Unlike __byte_perm, keeps bit 3 of each selector, which fills the byte with the sign of the chosen one.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// d += a * b on tensor cores, for 16 x 16 and 16 x 8 tiles. Lane 4g + t holds rows g and g + 8 of a and d, and column g
// of b; of k it holds the pairs at 2t and 2t + 8, and of d's columns the pair at 2t.
__device__ __forceinline__ void mma_bf16(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_f16(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// With sums in F16: d[0] holds row g's pair, and d[1] that of row g + 8.
__device__ __forceinline__ void mma_f16(uint32_t (&d)[2], uint4 a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
        : "+r"(d[0]), "+r"(d[1])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Four 8 x 8 tiles of 16-bit values, as an MMA holds them. Lane 8i + r names row r of tile i.
template <bool kTransposed>
__device__ __forceinline__ uint4 load_tiles(const void * shared) {
    uint4 tiles;
    if constexpr (kTransposed) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(tiles.x), "=r"(tiles.y), "=r"(tiles.z), "=r"(tiles.w)
                     : "r"(shared_address(shared))
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(tiles.x), "=r"(tiles.y), "=r"(tiles.z), "=r"(tiles.w)
                     : "r"(shared_address(shared))
                     : "memory");
    }
    return tiles;
}

__device__ __forceinline__ uint32_t transpose_tile(uint32_t tile) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(tile));
    return tile;
}

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(const From & from) {
    static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
}

// Unlike fminf and fmaxf, these keep a NaN.
__device__ __forceinline__ float at_most(float x, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    return x;
}

__device__ __forceinline__ float at_least(float x, float limit) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    return x;
}

// Stock's fast-math division is a product with this reciprocal.
__device__ __forceinline__ float reciprocal(float x) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
}

} // namespace flashrt
