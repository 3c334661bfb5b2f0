// Q/K norm, RoPE and the KV store: one block for each head.
#include <cuda_fp16.h>

#include "core/launch.cuh"
#include "kernels/heads.h"
#include "kernels/stock_math.cuh"

namespace flashrt::one_token {

static __global__ void __launch_bounds__(kMaxHeadSize) finish_head(const __grid_constant__ HeadsArgs args) {
    __shared__ __align__(16) float values[kMaxHeadSize];
    __shared__ __align__(16) float warp_squares[kMaxHeadSize / 32];
    pdl_begin(args.constant);

    int lane = 0, head = blockIdx.x;
    for (; head >= args.heads[lane]; ++lane) {
        head -= args.heads[lane];
    }
    const HeadOps & ops = args.ops[lane];
    const Rope & rope = ops.rope;

    const int i = threadIdx.x;
    const bool valid = i < ops.head_size;
    const bool turned = i < rope.dims;
    const int pair = rope.neox ? (i < rope.dims / 2 ? i : i - rope.dims / 2) : i / 2;
    const float weight = valid && ops.norm.weight ? ops.norm.weight[i] : 0.0f;
    if (turned && rope.freq_factors) {
        prefetch(rope.freq_factors + pair);
    }
    if (i < kMaxHeadSize / 32) {
        warp_squares[i] = 0.0f;
    }
    __syncthreads();
    pdl_wait();

    const int column = head * ops.head_size;

    const float * in = args.in[lane] + column;
    float x = valid ? in[i] : 0.0f;
    const float4 quad =
        ops.norm.weight && !ops.fused && 4 * i < ops.head_size ? reinterpret_cast<const float4 *>(in)[i] : float4{};
    const int64_t row = ops.cache_rows ? *ops.cache_rows : 0;
    const float2 turn = turned ? rope_rotation(rope, *rope.positions, pair) : float2{};

    if (ops.norm.weight) {
        const float sum = lane_sum(ops.fused ? x * x : sum_of_squares(quad));
        if (i % 32 == 0) {
            warp_squares[i / 32] = sum;
        }
        __syncthreads();
        x = x * rms_factor(tree_sum<kMaxHeadSize / 32>(warp_squares), ops.head_size, ops.norm.eps) * weight;
    }
    if (rope.positions) {
        values[i] = x;
        __syncthreads();
        if (turned) {
            const int first = rope.neox ? pair : 2 * pair;
            const float x0 = values[first], x1 = values[first + (rope.neox ? rope.dims / 2 : 1)];
            if (i == first) {
                x = fmaf(x0, turn.x, -(x1 * turn.y));
            } else {
                x = ops.fused ? fmaf(x1, turn.x, x0 * turn.y) : fmaf(x0, turn.y, x1 * turn.x);
            }
        }
    }
    if (valid && ops.cache_rows) {
        reinterpret_cast<half *>(static_cast<char *>(ops.out) + row * ops.cache_row_bytes)[column + i] =
            __float2half(x);
    } else if (valid) {
        static_cast<float *>(ops.out)[column + i] = x;
    }
}

void finish_heads(const Queue & queue, const HeadsArgs & args) {
    launch(queue, finish_head, args.heads[0] + args.heads[1] + args.heads[2], round_up(args.widest(), 32), 0, args);
}

} // namespace flashrt::one_token
