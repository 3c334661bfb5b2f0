// One block norms and quantizes a row for the kernel after it.
#include "core/launch.cuh"
#include "kernels/matvec/input.cuh"
#include "kernels/matvec/matvec.h"

namespace flashrt::one_token {

static __global__ void __launch_bounds__(kThreads) prepare_row(const __grid_constant__ PrepareArgs args) {
    __shared__ __align__(16) float warp_squares[2 * kWarps];
    pdl_begin(args.constant);
    load_input(args.input, args.prepared, warp_squares);
}

void launch(const Queue & queue, const Grid & grid, const PrepareArgs & args) {
    launch_kernel(queue, grid, prepare_row, args);
}

} // namespace flashrt::one_token
