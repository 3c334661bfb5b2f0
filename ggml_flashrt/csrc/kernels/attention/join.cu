// Joins the splits of a batch.
#include "kernels/attention/softmax.cuh"
#include "kernels/matmul/staged.cuh"

namespace flashrt::attention {

constexpr int kFan = JoinArgs::kFan;

// A team joins 128 values of a row's splits, in order, into the first of them, or into the output if that is all. A
// wholly masked split adds exact zeros, so a sequence's bits do not depend on the longest one.
template <typename Args>
static __global__ void __launch_bounds__(32 * kFan, 1) join_splits(const __grid_constant__ Args args) {
    __shared__ float4 warp_sums[kFan][32];
    __shared__ float2 warp_stats[kFan];
    const int warp = warp_index(), lane = threadIdx.x % 32, rank = warp % args.team;
    const int quads = args.head_size / 4, stride = args.stride, start = (blockIdx.y * kFan + rank) * kFan * stride;
    const int item = (blockIdx.x * blockDim.x / 32 + warp) / args.team;
    const int row = min(item / args.slices(), args.out_rows() - 1), quad = item % args.slices() * 32 + lane;
    const bool present = item < args.out_rows() * args.slices() && quad < quads;
    const int end = present ? min(args.splits - start, kFan * stride) : 0;
    if (args.sinks) {
        prefetch(args.sinks + row % args.heads);
    }
    if constexpr (batched::kStages<Args>) {
        begin_staging(args.staging);
    }
    pdl_wait();
    const size_t partial = size_t(row) * args.splits + start;
    const float2 * const stats = reinterpret_cast<float2 *>(args.partial_stats) + partial;
    float4 * const parts = reinterpret_cast<float4 *>(args.partial_out) + partial * quads + quad;
    const float sink = args.sinks ? args.sinks[row % args.heads] : -INFINITY;
    Softmax<Rounding::decode> softmax;
    float4 sum{};
    constexpr int kAhead = 8;
#pragma unroll 1
    for (int first = 0; first < end; first += kAhead * stride) {
        float2 next_stats[kAhead];
        float4 next_parts[kAhead];
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
            const int split = first + i * stride;
            next_stats[i] = split < end ? stats[split] : float2{kNoScore, 0.0f};
            next_parts[i] = split < end ? parts[split * quads] : float4{};
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
            sum = softmax.merge({next_stats[i].x, next_stats[i].y})(sum, next_parts[i]);
        }
    }
    if (args.team > 1) {
        warp_sums[warp][lane] = sum;
        if (lane == 0) {
            warp_stats[warp] = {softmax.top, softmax.total};
        }
        __syncthreads();
#pragma unroll 4
        for (int other = warp + 1; rank == 0 && other < warp + args.team; ++other) {
            sum = softmax.merge({warp_stats[other].x, warp_stats[other].y})(sum, warp_sums[other][lane]);
        }
    }
    if (!present || rank) {
        return;
    }
    if (gridDim.y > 1) {
        *parts = sum;
        if (quad == 0) {
            reinterpret_cast<float2 *>(args.joined_stats)[partial] = {softmax.top, softmax.total};
        }
    } else {
        sum = sum * reciprocal(softmax.total + softmax.weight(sink));
        reinterpret_cast<float4 *>(args.out)[size_t(row) * quads + quad] = sum;
        if constexpr (batched::kStages<Args>) {
            stage_quad(args.staging, 4 * (row * quads + quad), sum);
        }
    }
}

void launch(const Queue & queue, const Grid & grid, const JoinArgs & args) {
    launch_kernel(queue, grid, join_splits<JoinArgs>, args);
}

} // namespace flashrt::attention

void flashrt::batched::launch(const Queue & queue, const Grid & grid, const Staged<attention::JoinArgs> & args) {
    launch_kernel(queue, grid, attention::join_splits<Staged<attention::JoinArgs>>, args);
}
