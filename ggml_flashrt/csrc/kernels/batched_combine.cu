// The weighted sum of each token's experts, in slot order, with the shared expert and the residual.
#include "core/launch.cuh"
#include "kernels/batched.h"
#include "kernels/stock_math.cuh"

namespace flashrt::batched {

constexpr int kCombineThreads = 128;

static __global__ void __launch_bounds__(kCombineThreads) combine_quads(const __grid_constant__ CombineArgs args) {
    pdl_wait();
    const int quads = args.width / 4, quad = blockIdx.y * kCombineThreads + threadIdx.x;
    const size_t token = blockIdx.x, at = token * quads + quad;
    if (quad >= quads) {
        return;
    }
    const auto load = [&](const float * rows, size_t index) {
        return rows ? reinterpret_cast<const float4 *>(rows)[index] : float4{};
    };
    const float4 residual = load(args.merge.residual, at);
    float4 sum = load(args.shared, at);
    // Unrolled to the limit, so that all loads are in flight together.
    float4 parts[kMaxSlots];
    float weights[kMaxSlots];
#pragma unroll
    for (int slot = 0; slot < kMaxSlots; ++slot) {
        const size_t pair = token * args.slots + slot;
        parts[slot] = slot < args.slots ? load(args.parts, pair * quads + quad) : float4{};
        weights[slot] = slot < args.slots ? args.weights[pair] : 0.0f;
    }
#pragma unroll
    for (int slot = 0; slot < kMaxSlots; ++slot) {
        sum = sum + parts[slot] * weights[slot];
    }
    reinterpret_cast<float4 *>(args.merge.out)[at] = apply(args.merge, sum, residual);
}

void combine(const Queue & queue, const CombineArgs & args) {
    launch(queue, combine_quads, dim3(args.tokens, ceil_div(args.width / 4, kCombineThreads)), kCombineThreads, 0,
           args);
}

} // namespace flashrt::batched
