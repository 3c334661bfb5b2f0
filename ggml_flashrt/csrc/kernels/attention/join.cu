// Joins the splits of a batch.
#include "core/launch.cuh"
#include "kernels/attention/attention.h"
#include "kernels/attention/softmax.cuh"

namespace flashrt::attention {

constexpr int kJoinedSplits = JoinArgs::kJoinedSplits;

// A warp joins 128 values of up to 16 of a row's splits, in order, into the first of them, or into the output if that
// is all. A wholly masked split adds exact zeros, so a sequence's bits do not depend on the longest one.
static __global__ void __launch_bounds__(32 * JoinArgs::kWarps, 4) join_splits(const __grid_constant__ JoinArgs args) {
    const int quads = args.head_size / 4, stride = args.stride, start = blockIdx.y * kJoinedSplits * stride;
    const int item = blockIdx.x * JoinArgs::kWarps + warp_index(), row = min(item / args.slices(), args.out_rows() - 1);
    const int quad = item % args.slices() * 32 + threadIdx.x % 32;
    const bool present = item < args.out_rows() * args.slices() && quad < quads;
    const int end = present ? min(args.splits - start, kJoinedSplits * stride) : 0;
    if (args.sinks) {
        prefetch(args.sinks + row % args.heads);
    }
    pdl_wait();
    const size_t partial = size_t(row) * args.splits + start;
    float2 * const stats = reinterpret_cast<float2 *>(args.partial_stats) + partial;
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
    if (gridDim.y > 1) {
        __syncthreads();
        if (present) {
            *parts = sum;
        }
        if (present && quad == 0) {
            *stats = {softmax.top, softmax.total};
        }
    } else if (present) {
        reinterpret_cast<float4 *>(args.out)[size_t(row) * quads + quad] =
            sum * reciprocal(softmax.total + softmax.weight(sink));
    }
}

void launch(const Queue & queue, const Grid & grid, const JoinArgs & args) {
    launch_kernel(queue, grid, join_splits, args);
}

} // namespace flashrt::attention
