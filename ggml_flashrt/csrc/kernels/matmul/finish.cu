// Scale, bias, and an activation or the merge, for sums that cuBLAS has left.
#include "kernels/matmul/staged.cuh"
#include "kernels/rows/epilogue.cuh"

namespace flashrt::batched {

static __device__ __forceinline__ float4 make_quad(const FinishArgs & args, size_t token, int quad) {
    const Product & product = args.products[blockIdx.z];
    const size_t at = token * (product.matrix.rows / 4) + quad;
    const auto load = [&](const float * rows) { return rows ? reinterpret_cast<const float4 *>(rows)[at] : float4{}; };
    const auto finished = [&](const Weights & matrix, const float * sums) {
        const auto row = [&](int i, float sum) {
            return Terms{Terms::scale_of(matrix, 0), Terms::bias_of(matrix, 0, 4 * quad + i)}.fused(sum);
        };
        const float4 x = load(sums);
        return float4{row(0, x.x), row(1, x.y), row(2, x.z), row(3, x.w)};
    };
    float4 x = finished(product.matrix, args.sums[blockIdx.z][0]);
    const Activation::Kind kind = product.activation.kind;
    const Activator activate(kind == Activation::gelu ? Activation{Activation::geglu} : product.activation);
    if (kind == Activation::relu_squared) {
        x = {activate(x.x), activate(x.y), activate(x.z), activate(x.w)};
    } else if (kind) {
        const float4 up = product.up.data ? finished(product.up, args.sums[blockIdx.z][1]) : float4{1, 1, 1, 1};
        x = {activate(x.x, up.x), activate(x.y, up.y), activate(x.z, up.z), activate(x.w, up.w)};
    } else {
        x = apply(product.merge, x, load(product.merge.residual));
    }
    if (product.merge.out) {
        reinterpret_cast<float4 *>(product.merge.out)[at] = x;
    }
    return x;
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
