// Launches a lone query, and joins its splits where they form no cluster.
#include "core/launch.cuh"
#include "kernels/attention/lone_query_parts.cuh"

namespace flashrt::attention {

constexpr int kSlicePieces = LoneJoinArgs::kSlicePieces;

static __device__ __forceinline__ void copy_parts(const LoneJoinArgs & args, int head, int place, float * slices) {
    const int count = args.splitting.count;
    const float * parts = args.parts + size_t(head) * count * args.part_floats();
    pdl_wait();
    for (int i = threadIdx.x; i < count * kSlicePieces; i += LoneJoinArgs::threads(false)) {
        const int piece = i % kSlicePieces;
        copy_async(slices + 4 * i,
                   parts + i / kSlicePieces * args.part_floats() + (piece < 8 ? place + 4 * piece : args.head_size));
    }
    commit_copies();
    await_copies<0>();
}

// A warp makes a split's part of its quarters, as the warps of stock's block do.
static __device__ __forceinline__ void join_quarters(const LoneJoinArgs & args, int head, int place, float * slices) {
    const int count = args.splitting.count, lane = threadIdx.x % 32;
    const bool has_two_chains = LoneQueryArgs::quant_chains(args.head_size) == 2;
    pdl_wait();
    for (int split = warp_index(); split < count; split += LoneJoinArgs::threads(true) / 32) {
        float sums[4][2], totals[4], tops[4], sum = 0.0f;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float * quarter = args.parts + (size_t(head * count + split) * 4 + i) * args.quarter_floats();
            sums[i][0] = quarter[place + lane];
            sums[i][1] = has_two_chains ? quarter[args.head_size + place + lane] : -0.0f; // which changes no bit
            totals[i] = quarter[args.quarter_sums() + lane];
            tops[i] = quarter[args.quarter_sums() + 32];
        }
        const float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float gain = Softmax<Rounding::stock_vector>::fade(tops[i] - top);
            sum = sum + sums[i][0] * gain + sums[i][1] * gain;
            totals[i] = lane_sum(totals[i] * gain);
        }
        float * const slice = slices + 4 * kSlicePieces * split;
        slice[lane] = sum;
        if (lane < 2) {
            slice[32 + lane] = lane ? tree_sum<4>(totals) : top;
        }
    }
}

template <bool kVector, bool kQuarters = false>
static __global__ void __launch_bounds__(LoneJoinArgs::threads(kQuarters))
    join_parts(const __grid_constant__ LoneJoinArgs args) {
    extern __shared__ __align__(16) float slices[];
    const int count = args.splitting.count, head = blockIdx.y, place = 32 * blockIdx.x;
    if constexpr (kQuarters) {
        join_quarters(args, head, place, slices);
    } else {
        copy_parts(args, head, place, slices);
    }
    __syncthreads();
    if (warp_index() == 0) {
        args.out[head * args.head_size + place + threadIdx.x] =
            join<kVector, 4 * kSlicePieces>(slices + threadIdx.x, slices + 32, count);
    }
}

void launch(const Queue & queue, const Grid & grid, const LoneQueryArgs & args) {
    const auto launch_any_vector = args.splitting.form == Splitting::vector_quants ? launch_quants : launch_vectors;
    (args.splitting.is_vector() ? launch_any_vector : launch_mmas)(queue, grid, args);
}

void launch(const Queue & queue, const Grid & grid, const LoneJoinArgs & args) {
    const auto of_splits = args.splitting.is_vector() ? join_parts<true> : join_parts<false>;
    launch_kernel(queue, grid, args.in_quarters ? join_parts<true, true> : of_splits, args);
}

} // namespace flashrt::attention
