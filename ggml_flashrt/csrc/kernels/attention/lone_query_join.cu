// Launches a lone query, and joins its splits where they form no cluster.
#include "core/launch.cuh"
#include "kernels/attention/lone_query_parts.cuh"

namespace flashrt::attention {

constexpr int kJoinThreads = LoneJoinArgs::kThreads, kSlicePieces = LoneJoinArgs::kSlicePieces;

template <bool kVector>
static __global__ void __launch_bounds__(kJoinThreads) join_parts(const __grid_constant__ LoneJoinArgs args) {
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

void launch(const Queue & queue, const Grid & grid, const LoneQueryArgs & args) {
    const auto launch_any_vector = args.splitting.form == Splitting::vector_quants ? launch_quants : launch_vectors;
    (args.splitting.is_vector() ? launch_any_vector : launch_mmas)(queue, grid, args);
}

void launch(const Queue & queue, const Grid & grid, const LoneJoinArgs & args) {
    launch_kernel(queue, grid, args.splitting.is_vector() ? join_parts<true> : join_parts<false>, args);
}

} // namespace flashrt::attention
