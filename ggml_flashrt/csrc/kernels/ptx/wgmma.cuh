// Hopper's warpgroup MMA. Only code compiled for sm_90a may use these.
#pragma once

#include "kernels/ptx/transfer.cuh"

namespace flashrt::sm90 {

constexpr int kGroupThreads = 128;

// Operands in shared memory are rows of 128 bytes, in tiles aligned to 1,024. A row's 16-byte pieces are permuted.
constexpr int kRowBytes = 128;

__device__ __forceinline__ int swizzled(int row, int piece) {
    return row * kRowBytes + 16 * (piece ^ row % 8);
}

__device__ __forceinline__ char * align_tile(char * shared) {
    return shared + (-shared_address(shared) & 1023);
}

// Describes such a tile from byte `at` on: 128-byte swizzle, and every `step`-th group of eight rows.
__device__ __forceinline__ uint64_t describe(const void * at, int step = 1) {
    return (shared_address(at) >> 4 & 0x3fff) | uint64_t(64) << 16 | uint64_t(64 * step) << 32 | uint64_t(1) << 62;
}

// Orders register writes before the next MMAs.
__device__ __forceinline__ void fence_registers() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_mmas() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void await_mmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of sums across a wait, which it cannot see that they depend on.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
    for (float & sum : sums) {
        asm volatile("" : "+f"(sum)::"memory");
    }
}

__device__ __forceinline__ void pin(uint4 & operand) {
    asm volatile("" : "+r"(operand.x), "+r"(operand.y), "+r"(operand.z), "+r"(operand.w)::"memory");
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void claim_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// clang-format off
#define FRT_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FRT_SIXTEEN(i) FRT_FOUR(i), FRT_FOUR(i + 4), FRT_FOUR(i + 8), FRT_FOUR(i + 12)
#define FRT_SUMS16 FRT_SIXTEEN(0)
#define FRT_SUMS32 FRT_SUMS16, FRT_SIXTEEN(16)
#define FRT_SUMS48 FRT_SUMS32, FRT_SIXTEEN(32)
#define FRT_SUMS64 FRT_SUMS48, FRT_SIXTEEN(48)
#define FRT_NAMES16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FRT_NAMES32 FRT_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FRT_NAMES48 FRT_NAMES32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FRT_NAMES64 FRT_NAMES48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FRT_MMA(name, count, form, operands)                                                             \
    __device__ __forceinline__ void name(float (&d)[count], uint4 a, uint64_t b) {                       \
        asm volatile("wgmma.mma_async.sync.aligned." form " {" FRT_NAMES##count "}, " operands ";"       \
                     : FRT_SUMS##count : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));                \
    }

// d += a * b for 64 x 16 values of a, each warp holding 16 rows as for mma_bf16, and 2 * count columns.
// A row of b's tile is a column's k values.
FRT_MMA(mma_bf16, 16, "m64n32k16.f32.bf16.bf16", "{%16,%17,%18,%19}, %20, 1, 1, 1, 0")
FRT_MMA(mma_bf16, 32, "m64n64k16.f32.bf16.bf16", "{%32,%33,%34,%35}, %36, 1, 1, 1, 0")
FRT_MMA(mma_bf16, 48, "m64n96k16.f32.bf16.bf16", "{%48,%49,%50,%51}, %52, 1, 1, 1, 0")
FRT_MMA(mma_bf16, 64, "m64n128k16.f32.bf16.bf16", "{%64,%65,%66,%67}, %68, 1, 1, 1, 0")
FRT_MMA(mma_f16,  32, "m64n64k16.f32.f16.f16", "{%32,%33,%34,%35}, %36, 1, 1, 1, 0")
// Here a row of b's tile is one k's 64 columns.
FRT_MMA(mma_f16_transposed, 32, "m64n64k16.f32.f16.f16", "{%32,%33,%34,%35}, %36, 1, 1, 1, 1")

#define FRT_SHARED_MMA(name, count, form, operands)                                                      \
    __device__ __forceinline__ void name(float (&d)[count], uint64_t a, uint64_t b) {                    \
        asm volatile("wgmma.mma_async.sync.aligned." form " {" FRT_NAMES##count "}, " operands ";"       \
                     : FRT_SUMS##count : "l"(a), "l"(b));                                                \
    }

// The same for 64 rows of 32 bytes of a, in shared memory.
FRT_SHARED_MMA(mma_bf16, 16, "m64n32k16.f32.bf16.bf16", "%16, %17, 1, 1, 1, 0, 0")
FRT_SHARED_MMA(mma_bf16, 32, "m64n64k16.f32.bf16.bf16", "%32, %33, 1, 1, 1, 0, 0")
FRT_SHARED_MMA(mma_f16,  32, "m64n64k16.f32.f16.f16", "%32, %33, 1, 1, 1, 0, 0")
FRT_SHARED_MMA(mma_e4m3, 16, "m64n32k32.f32.e4m3.e4m3", "%16, %17, 1, 1, 1")
FRT_SHARED_MMA(mma_e4m3, 32, "m64n64k32.f32.e4m3.e4m3", "%32, %33, 1, 1, 1")
FRT_SHARED_MMA(mma_e4m3, 48, "m64n96k32.f32.e4m3.e4m3", "%48, %49, 1, 1, 1")
FRT_SHARED_MMA(mma_e4m3, 64, "m64n128k32.f32.e4m3.e4m3", "%64, %65, 1, 1, 1")
// clang-format on

} // namespace flashrt::sm90
