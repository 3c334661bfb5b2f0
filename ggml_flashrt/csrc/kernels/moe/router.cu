// Norm and router logits. Each half of a block sums one row as a block of stock's mul_mat_vec_f does.
#include <type_traits>

#include "core/launch.cuh"
#include "kernels/matvec/input.cuh"
#include "kernels/moe/ffn.h"

namespace flashrt::one_token {

constexpr int kRowThreads = kThreads / 2;

// `kPlain` promises NVFP4 experts, no norm of the router's own, and no other reader of the normed row.
template <bool kPlain>
static __global__ void __launch_bounds__(kThreads, 3) router_logits(const __grid_constant__ RouterArgs args) {
    using Formats = std::conditional_t<kPlain, formats::List<formats::nvfp4>, formats::All>;
    extern __shared__ __align__(16) char shared[];
    __shared__ __align__(16) float warp_squares[2 * kWarps], sums[2][kRowThreads / 32];
    const Router & router = args.router;
    const Weights & weights = router.weights;
    const bool own_norm = !kPlain && router.norm_weight;
    const int half = threadIdx.x / kRowThreads, thread = threadIdx.x % kRowThreads, quads = args.input.width / 4;
    const int index = min(2 * int(blockIdx.x) + half, args.rows() - 1);
    // The experts' input, and the router's if that differs. A thread replaces only the weights that it stored.
    float4 *const normed = reinterpret_cast<float4 *>(shared), *const own = normed + (own_norm ? quads : 0);
    char * const row = shared + args.row_floats() * sizeof(float) + half * weights.row_bytes;

    pdl_begin(args.constant);
    copy_async(row, index < weights.rows ? weights.row(0, index) : router.shared_gate, weights.row_bytes, thread,
               kRowThreads);
    commit_copies();
    const float bias = weights.bias && index < weights.rows ? weights.bias[index] : -0.0f;
    for (int quad = threadIdx.x; own_norm && quad < quads; quad += kThreads) {
        own[quad] = reinterpret_cast<const float4 *>(router.norm_weight)[quad];
    }
    for_each_normed(args.input, warp_squares, [&](float4 value, float4 weight, int quad, bool valid) {
        if (valid && own_norm) {
            own[quad] = value * router.gain * own[quad];
        }
        if (valid) {
            normed[quad] = value * weight;
        }
    });
    await_copies<0>();
    __syncthreads();

    float sum = 0.0f;
    if (thread < args.stock_threads) {
        const bool bf16 = weights.format == GGML_TYPE_BF16;
#pragma unroll 4
        for (int pair = thread; pair < 2 * quads; pair += args.stock_threads) {
            const float2 x = reinterpret_cast<const float2 *>(own)[pair];
            const float2 w = bf16 ? __bfloat1622float2(reinterpret_cast<const nv_bfloat162 *>(row)[pair])
                                  : reinterpret_cast<const float2 *>(row)[pair];
            sum = fmaf(w.y, x.y, fmaf(w.x, x.x, sum));
        }
    }
    sum = lane_sum(sum);
    if (thread % 32 == 0) {
        sums[half][thread / 32] = sum;
    }
    __syncthreads();
    if (thread == 0 && 2 * int(blockIdx.x) + half < args.rows()) {
        args.logits[index] = tree_sum<kRowThreads / 32>(sums[half]) + bias;
    }
    // The blocks share out the experts' input, on a warp that has no logit to write.
    if (threadIdx.x / 32 == 1) {
        for (int quad = blockIdx.x * 32 + threadIdx.x % 32; (quad & ~31) < quads; quad += gridDim.x * 32) {
            const float4 value = quad < quads ? normed[quad] : float4{};
            Quad(value, quad, quad < quads).store<Formats>(args.prepared, args.input.layout);
            if (!kPlain && args.input.normed && quad < quads) {
                reinterpret_cast<float4 *>(args.input.normed)[quad] = value;
            }
        }
    }
}

void launch(const Queue & queue, const Grid & grid, const RouterArgs & args) {
    const InputLayout & layout = args.input.layout;
    const bool plain = layout.count == 1 && layout.copies[0].form == formats::nvfp4::kInput &&
                       !args.router.norm_weight && !args.input.normed;
    launch_kernel(queue, grid, plain ? router_logits<true> : router_logits<false>, args);
}

} // namespace flashrt::one_token
