// Matrices times one row: with scale, bias and residual, or as gate and up. The weights set out before the PDL wait.
#include "core/launch.cuh"
#include "kernels/tiles/totals.cuh"

namespace flashrt::tiles {

struct MatvecHeader {
    alignas(16) float warp_squares[2 * kWarps];
    Transfer transfer;
};

static_assert(sizeof(MatvecHeader) <= kHeaderBytes, "the header must fit its place");

template <bool kGated>
static __global__ void __launch_bounds__(kThreads, 2) multiply_tile(const __grid_constant__ MatvecArgs args) {
    extern __shared__ __align__(16) char shared[];
    MatvecHeader & header = *reinterpret_cast<MatvecHeader *>(shared);
    const int blocks = args.matrices[0].blocks(), side_blocks = args.tile_rows * blocks;
    const int tile_blocks = side_blocks * (1 + kGated), tile = blockIdx.x, warp = warp_index();
    QuantBlock * const input = reinterpret_cast<QuantBlock *>(shared + kHeaderBytes);
    char * const weights = reinterpret_cast<char *>(input + blocks);
    float2 * const totals = reinterpret_cast<float2 *>(weights + tile_blocks * kBlockBytes);
    const int index = kGated ? 0 : (tile >= args.ends[0]) + (tile >= args.ends[1]);
    const int first_row = (tile - (index ? args.ends[index - 1] : 0)) * args.tile_rows;
    const int rows = min(args.tile_rows, args.matrices[index].rows - first_row); // not positive in an idle block
    pdl_begin(args.constant);

    // The last warp loads, since the first ones have rows to finish.
    if (warp == kWarps - 1) {
        if (threadIdx.x % 32 == 0) {
            header.transfer.init();
        }
        __syncwarp();
#pragma unroll
        for (int side = 0; side <= kGated; ++side) {
            if (const Weights & matrix = args.matrices[index + side]; rows > 0) {
                header.transfer.copy(weights + side * side_blocks * kBlockBytes, matrix.row(0, first_row),
                                     rows * matrix.row_bytes);
            }
        }
        header.transfer.commit();
    }

    // The row that this thread helps to finish.
    const int group = threadIdx.x / kRowLanes, side = kGated ? group % 2 : 0, in_tile = kGated ? group / 2 : group;
    const int row = first_row + in_tile;
    const bool present = in_tile < rows;
    const Terms terms = present ? terms_of(args.matrices[index + side], 0, row) : Terms{};
    const Merge & merge = args.merges[index];
    RowPlace place(blocks);
    one_token::load_input<Formats>(args.input, reinterpret_cast<char *>(input), header.warp_squares);
    __syncthreads();

    const float residual = !kGated && present && merge.residual ? merge.residual[row] : 0.0f;
    header.transfer.wait();
#pragma unroll 2
    for (int block = threadIdx.x; block < tile_blocks; block += kThreads) {
        totals[block] = block_totals(weights, block, input[place.next()]);
    }
    __syncthreads();
    if (32 * warp < rows * (1 + kGated) * kRowLanes) {
        const float sum = row_sum(totals + side * side_blocks + in_tile * blocks, present ? blocks : 0);
        const float value =
            kGated ? activated(args.activation, sum, terms) : apply(merge, terms.in_turn(sum), residual);
        if (present && threadIdx.x % (kRowLanes * (1 + kGated)) == 0) {
            merge.out[row] = value;
        }
    }
}

void launch(const Queue & queue, const Grid & grid, const MatvecArgs & args) {
    launch_kernel(queue, grid, args.activation.kind ? multiply_tile<true> : multiply_tile<false>, args);
}

} // namespace flashrt::tiles
