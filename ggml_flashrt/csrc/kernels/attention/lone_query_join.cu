// Joins a lone query's splits where they are too many for a cluster. A block takes 32 values of one head.
#include "core/launch.cuh"
#include "kernels/attention/lone_query_parts.cuh"

namespace flashrt::one_token {

constexpr int kJoinThreads = 256;
constexpr int kSlicePieces = 9; // of 16 bytes: a part's 32 values, then its largest score and sum

static_assert(16 * kSlicePieces * Splitting::kMostSplits <= Splitting::kSharedBytes, "the matcher counts on this");

template <bool kVector>
static __global__ void __launch_bounds__(kJoinThreads) join_parts(const __grid_constant__ LoneQueryArgs args) {
    extern __shared__ __align__(16) float slices[];
    const int count = args.splitting.count, head = blockIdx.y, place = 32 * blockIdx.x;
    const float * parts = args.parts + size_t(head) * count * args.part_floats();
    pdl_wait();
    for (int i = threadIdx.x; i < count * kSlicePieces; i += kJoinThreads) {
        const int piece = i % kSlicePieces;
        copy_async(slices + 4 * i,
                   parts + i / kSlicePieces * args.part_floats() + (piece < 8 ? place + 4 * piece : args.head_size));
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
    if (warp_index() == 0) {
        args.out[head * args.head_size + place + threadIdx.x] =
            join<kVector, 4 * kSlicePieces>(slices + threadIdx.x, slices + 32, count);
    }
}

void launch_splits(const Queue & queue, void (*kernel)(SplitLaunch), int threads, size_t shared_bytes,
                   const LoneQueryArgs & args, int group_heads) {
    const int ratio = args.heads / args.kv_heads;
    const dim3 grid(args.splitting.count, ceil_div(ratio, group_heads), args.kv_heads);
    const bool clustered = args.splitting.count <= queue.device.cluster_blocks();
    const Eviction eviction = args.cells < AttentionArgs::kLongCells ? Eviction::normal : Eviction::first;
    launch(queue, kernel, grid, threads, shared_bytes, SplitLaunch{args, ratio, group_heads, clustered, eviction},
           clustered);
    if (!clustered) {
        launch(queue, args.splitting.form == Splitting::vector ? join_parts<true> : join_parts<false>,
               dim3(args.head_size / 32, args.heads), kJoinThreads, 16 * kSlicePieces * args.splitting.count, args);
    }
}

} // namespace flashrt::one_token
