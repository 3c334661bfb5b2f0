// Matrices times one row, with scale, bias and residual. The first weights are on their way before the PDL wait.
#include "core/launch.cuh"
#include "kernels/matvec/blocks.cuh"
#include "kernels/matvec/matvec.h"

namespace flashrt::one_token {

template <typename Block>
static __global__ void __launch_bounds__(kThreads, 2) multiply_row(const __grid_constant__ MatvecArgs args) {
    extern __shared__ __align__(16) char shared[];
    const int slot = blockIdx.y;
    Block block(args.share, shared);
    pdl_begin(args.constant && !args.ids);
    block.request_dense();
    if (args.ids) {
        if (threadIdx.x == 0) {
            block.header().route.publish(0, args.ids[slot]);
        }
        __syncwarp();
        block.request_routed();
    }
    load_input<typename Block::Formats>(args.input, block.input(), block.header().warp_squares,
                                        slot * args.input_stride);

    // Each matrix has four warps to write its rows.
    constexpr int kWriters = kThreads / kMostParts;
    const int p = warp_index() % kMostParts, first = warp_index() / kMostParts * 32 + threadIdx.x % 32;
    const Part & part = args.share.parts[p];
    const Merge & merge = args.merges[p];
    const int rows = Block::rows(part), start = Block::first_row(part);
    const auto residual_of = [&](int row) { return row < rows && merge.residual ? merge.residual[start + row] : 0.0f; };
    float residual = residual_of(first);
    __syncthreads();
    block.run();

#pragma unroll 1
    for (int row = first; row < rows; residual = residual_of(row += kWriters)) {
        merge.out[slot * part.weights.rows + start + row] =
            apply(merge, block.template result<false>(p, 0, row), residual);
    }
}

void launch(const Queue & queue, const Grid & grid, const MatvecArgs & args) {
    using namespace formats;
    with_block<List<bf16>, List<q8_0, bf16>, List<f8_e4m3, bf16>, List<nvfp4, f32>>(args.share, [&](auto block) {
        launch_kernel(queue, grid, multiply_row<typename decltype(block)::Type>, args);
    });
}

} // namespace flashrt::one_token
