// The weighted sum of each token's experts, in slot order, with the shared expert and the residual.
#include "kernels/matmul/staged.cuh"
#include "kernels/rows/epilogue.cuh"

namespace flashrt::batched {

constexpr int kCombineThreads = CombineArgs::kThreads;

// `at` is the quad's place among those of all rows.
template <typename Args>
static __device__ __forceinline__ float4 combine(const Args & args, size_t token, int quads, int quad, size_t at) {
    const auto load = [&](const float * rows, size_t index) {
        return rows ? reinterpret_cast<const float4 *>(rows)[index] : float4{};
    };
    const float4 residual = load(args.merge.residual, at);
    // Adding minus zero changes no bit of the first product.
    float4 sum = args.shared ? load(args.shared, at) : float4{-0.0f, -0.0f, -0.0f, -0.0f};
    if (args.shared_logits) {
        sum = sum * sigmoid(args.shared_logits[token]);
    }
    const float4 * part = reinterpret_cast<const float4 *>(args.parts) + token * args.slots * quads + quad;
    const float * weight = args.weights + token * args.slots;
    constexpr int kTogether = kStages<Args> ? 4 : 8; // loads in flight, as the registers allow
#pragma unroll 1
    for (int left = args.slots; left > 0; left -= kTogether, part += kTogether * quads, weight += kTogether) {
        float4 parts[kTogether];
        float weights[kTogether], factors[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
            parts[i] = part[min(i, left - 1) * quads];
            weights[i] = weight[min(i, left - 1)];
            factors[i] = args.factors ? args.factors[weight - args.weights + min(i, left - 1)] : 1.0f;
        }
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
            if (i < left) {
                const float4 x = parts[i] * factors[i];
                const float w = weights[i];
                sum = {fmaf(x.x, w, sum.x), fmaf(x.y, w, sum.y), fmaf(x.z, w, sum.z), fmaf(x.w, w, sum.w)};
            }
        }
    }
    return reinterpret_cast<float4 *>(args.merge.out)[at] = apply(args.merge, sum, residual);
}

static __device__ __forceinline__ float4 make_quad(const Staged<CombineArgs> & args, size_t token, int quad) {
    const int quads = args.width / 4;
    return combine(args, token, quads, quad, token * quads + quad);
}

static __global__ void __launch_bounds__(kCombineThreads) combine_quads(const __grid_constant__ CombineArgs args) {
    pdl_wait();
    const int quads = args.width / 4, quad = blockIdx.y * kCombineThreads + threadIdx.x;
    const size_t token = blockIdx.x, at = token * quads + quad;
    if (quad < quads) {
        combine(args, token, quads, quad, at);
    }
}

void launch(const Queue & queue, const Grid & grid, const CombineArgs & args) {
    launch_kernel(queue, grid, combine_quads, args);
}

void launch(const Queue & queue, const Grid & grid, const Staged<CombineArgs> & args) {
    launch_kernel(queue, grid, make_and_stage<CombineArgs>, args);
}

} // namespace flashrt::batched
