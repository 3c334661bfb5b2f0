// Norm and router logits. Each half of a block sums one row as a block of stock's mul_mat_vec_f does.
#include <cuda_bf16.h>

#include "core/launch.cuh"
#include "kernels/matvec/input.cuh"

namespace flashrt::one_token {

constexpr int kRowThreads = kThreads / 2;

struct RouterLaunch : RouterArgs {
    int stock_threads;
};

static __global__ void __launch_bounds__(kThreads, 3) router_logits(const __grid_constant__ RouterLaunch args) {
    extern __shared__ __align__(16) char shared[];
    const SharedInput input(args.input, shared);
    const int half = threadIdx.x / kRowThreads;
    const int thread = threadIdx.x % kRowThreads;
    const int expert = min(2 * int(blockIdx.x) + half, args.experts - 1);
    float * sums = reinterpret_cast<float *>(shared + args.input.shared_bytes()) + half * kRowThreads / 32;
    char * row = shared + args.input.shared_bytes() + 64 + half * args.row_bytes();

    pdl_begin(args.constant);
    copy_async(row, static_cast<const char *>(args.matrix.data) + expert * args.row_bytes(), args.row_bytes(), thread,
               kRowThreads);
    commit_copies();
    input.fetch_norm_weight();
    pdl_wait();

    input.for_each_normed([&](float4 value, int quad, bool valid) {
        if (valid) {
            input.row()[quad] = value;
        }
    });
    await_copies<0>();
    __syncthreads();

    float sum = 0.0f;
    if (thread < args.stock_threads) {
#pragma unroll 4
        for (int pair = thread; pair < args.input.width / 2; pair += args.stock_threads) {
            const float2 x = reinterpret_cast<const float2 *>(input.row())[pair];
            const float2 w = args.matrix.bf16 ? __bfloat1622float2(reinterpret_cast<const nv_bfloat162 *>(row)[pair])
                                              : reinterpret_cast<const float2 *>(row)[pair];
            sum = fmaf(w.y, x.y, fmaf(w.x, x.x, sum));
        }
    }
    sum = lane_sum(sum);
    if (thread % 32 == 0) {
        sums[thread / 32] = sum;
    }
    __syncthreads();
    if (thread == 0 && 2 * int(blockIdx.x) + half < args.experts) {
        args.logits[expert] = tree_sum<kRowThreads / 32>(sums);
    }
    // The blocks share out the quantization, on a warp that has no logit to write.
    if (threadIdx.x / 32 == 1) {
        const int quads = args.input.width / 4;
        for (int quad = blockIdx.x * 32 + threadIdx.x % 32; (quad & ~31) < quads; quad += gridDim.x * 32) {
            quantize_quad(quad < quads ? input.row()[quad] : float4{}, quad, quad < quads, args.quantized);
        }
    }
}

// Stock takes the smallest block that needs the fewest passes over the row's pairs.
static int stock_threads(int width) {
    const int passes = ceil_div(width / 2, kRowThreads);
    return round_up(ceil_div(width / 2, passes), 32);
}

void route(const Queue & queue, const RouterArgs & args) {
    launch(queue, router_logits, on_every_sm(queue, ceil_div(args.experts, 2)), kThreads, args.shared_bytes(),
           RouterLaunch{args, stock_threads(args.input.width)});
}

} // namespace flashrt::one_token
