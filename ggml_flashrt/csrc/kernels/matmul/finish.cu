// Finishes the sums that cuBLAS has left.
#include "kernels/matmul/finish.cuh"
#include "kernels/matmul/staged.cuh"

namespace flashrt::batched {

static __device__ __forceinline__ float4 make_quad(const FinishArgs & args, size_t token, int quad) {
    const Product & product = args.products[blockIdx.z];
    const auto load = [&](const float * sums) {
        return sums ? reinterpret_cast<const float4 *>(sums)[token * (product.matrix.rows / 4) + quad] : float4{};
    };
    const float4 own = load(args.sums[blockIdx.z][0]), up = load(args.sums[blockIdx.z][1]);
    return QuadEpilogue(product, 4 * quad).store(token, own, up);
}

static __global__ void __launch_bounds__(FinishArgs::kThreads) finish_quads(const __grid_constant__ FinishArgs args) {
    pdl_wait();
    if (const int quad = blockIdx.y * blockDim.x + threadIdx.x; 4 * quad < args.products[blockIdx.z].matrix.rows) {
        make_quad(args, blockIdx.x, quad);
    }
}

void launch(const Queue & queue, const Grid & grid, const FinishArgs & args) {
    launch_kernel(queue, grid, finish_quads, args);
}

void launch(const Queue & queue, const Grid & grid, const Staged<FinishArgs> & args) {
    launch_kernel(queue, grid, make_and_stage<FinishArgs>, args);
}

} // namespace flashrt::batched
