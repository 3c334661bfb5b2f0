// NVFP4 matrices times one row, with scale, bias and residual.
#include "core/launch.cuh"
#include "kernels/q8_input.cuh"
#include "kernels/row_stream.cuh"

namespace flashrt::one_token {

static constexpr int total_rows(const MatvecArgs & args) {
    return args.matrices[0].rows + args.matrices[1].rows + args.matrices[2].rows;
}

static __global__ void __launch_bounds__(kThreads, 2) matvec_rows(const __grid_constant__ MatvecArgs args) {
    extern __shared__ __align__(16) char shared[];
    const SharedInput input(args.input, shared);
    pdl_begin(args.constant && !args.ids);

    const int slot = blockIdx.y;
    const int expert = args.ids ? args.ids[slot] : 0;
    const int rows = total_rows(args);
    // The matrix and row of this half warp. With an odd count, the last pair has its row twice.
    const auto place = [&](int pair) {
        int2 at{0, min(2 * pair + int(threadIdx.x / 16 % 2), rows - 1)};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            if (at.x == i && at.y >= args.matrices[i].rows) {
                at = {i + 1, at.y - args.matrices[i].rows};
            }
        }
        return at;
    };
    RowStream stream(ceil_div(rows, 2), args.matrices[0].blocks(), shared + args.input.shared_bytes(), [&](int pair) {
        const int2 at = place(pair);
        return row_of(args.matrices[at.x], expert, at.y);
    });
    stream.fill(ceil_div(rows, 2));
    if (threadIdx.x < 3 && args.matrices[threadIdx.x].scale) {
        prefetch(args.matrices[threadIdx.x].scale + expert);
    }
    input.fetch_norm_weight();
    pdl_wait();
    input.load(slot * args.input_stride);
    __syncthreads();

    struct Row {
        int2 at;
        RowTerms terms;
        float residual;
    };
    stream.run(
        input.blocks(),
        [&](int pair) {
            const int2 at = place(pair);
            const float * residual = args.merges[at.x].residual;
            return Row{at, RowTerms(args.matrices[at.x], expert, at.y), residual ? residual[at.y] : 0.0f};
        },
        [&](int pair, const Row & row, float sum) {
            if (threadIdx.x % 16 == 0 && 2 * pair + int(threadIdx.x / 16 % 2) < rows) {
                const Merge & merge = args.merges[row.at.x];
                // Stock rounds the scaled sum, as fma(sum, scale, 0), before it adds a bias.
                const float value = fmaf(sum, row.terms.scale, 0.0f) + row.terms.bias;
                merge.out[slot * rows + row.at.y] = apply(merge, value, row.residual);
            }
        });
}

void matvec(const Queue & queue, const MatvecArgs & args) {
    const StreamShape shape(ceil_div(total_rows(args), 2), std::max(1, queue.device.sm_count / args.slots));
    launch(queue, matvec_rows, dim3(shape.blocks, args.slots), kThreads, stream_shared_bytes(args.input, shape.warps),
           args);
}

} // namespace flashrt::one_token
