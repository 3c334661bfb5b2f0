// Gate and up projections with their activation. Dense weights are on their way before the PDL wait.
#include "core/launch.cuh"
#include "kernels/matvec/blocks.cuh"
#include "kernels/moe/route.cuh"

namespace flashrt::one_token {

template <typename Block>
static __global__ void __launch_bounds__(kThreads, 2) gate_and_up(const __grid_constant__ GluArgs args) {
    extern __shared__ __align__(16) char shared[];
    const Gating & gating = args.route.gating;
    const int lane = threadIdx.x % 32, warp = warp_index();
    const bool routes = gating.slots && warp == kWarps - 1;
    Block block(args.share, shared);
    Route & route = block.header().route;
    pdl_begin(args.constant);
    if (routes && gating.bias && 16 * lane < gating.experts) {
        prefetch(gating.bias + 16 * lane);
    }
    block.request_dense();
    if (!routes || !args.input.prepared) {
        load_input<typename Block::Formats>(args.input, block.input(), block.header().warp_squares);
    }
    if (routes) {
        pdl_wait();
        find_route<false>(args.route, route);
        __syncwarp();
        if (args.kept_ids && blockIdx.x == 0 && lane < gating.slots) {
            args.kept_ids[lane] = route.experts[lane];
            args.kept_weights[lane] = route.weights[lane];
        }
    }
    block.request_routed();

    // A warp writes the rows of each slot, and the others those of a dense matrix.
    const bool routed = warp < gating.slots;
    const int p = routed ? args.share.dense : 0, slot = routed ? warp : 0;
    const Part & part = args.share.parts[p];
    const int rows = routed || args.share.dense ? Block::rows(part) : 0;
    float * const hidden =
        args.hidden + (p ? args.share.parts[0].weights.rows : 0) + slot * part.weights.rows + Block::first_row(part);
    __syncthreads();
    block.run();

    const Activator activate(args.activation);
    const int up = p + (args.activation.kind != Activation::relu_squared);
    const int step = routed ? 32 : kThreads - 32 * gating.slots;
#pragma unroll 1
    for (int row = routed ? lane : threadIdx.x - 32 * gating.slots; row < rows; row += step) {
        hidden[row] =
            activate.like_stock(block.template result<true>(p, slot, row), block.template result<true>(up, slot, row));
    }
}

void launch(const Queue & queue, const Grid & grid, const GluArgs & args) {
    with_block(args.share,
               [&](auto block) { launch_kernel(queue, grid, gate_and_up<typename decltype(block)::Type>, args); });
}

} // namespace flashrt::one_token
