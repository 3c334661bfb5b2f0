// NVFP4 matrices times one row: with scale, bias and residual, or as a gate and an up projection with SwiGLU.
//
// Each SM has one block, which streams tiles of whole rows. The first two are on their way before the PDL wait.
#include "core/launch.cuh"
#include "kernels/matvec/input.cuh"
#include "kernels/matvec/row_sum.cuh"
#include "kernels/ptx/transfer.cuh"

namespace flashrt::one_token {

struct MatvecLaunch : MatvecArgs {
    int tile_rows;
    int ends[3]; // of each matrix's tiles
    int stages;
};

template <bool kGated>
static __global__ void __launch_bounds__(kThreads, 2) matvec_tiles(const __grid_constant__ MatvecLaunch args) {
    extern __shared__ __align__(16) char shared[];
    const SharedInput input(args.input, shared + kHeaderBytes);
    Transfer * const transfers = reinterpret_cast<Transfer *>(shared);
    const int blocks = args.matrices[0].blocks(), side_blocks = args.tile_rows * blocks;
    const int tile_blocks = side_blocks * (1 + kGated), tiles = args.ends[2];
    char * const weights = shared + kHeaderBytes + args.input.shared_bytes();
    float2 * const all_totals = reinterpret_cast<float2 *>(weights + args.stages * tile_blocks * kBlockBytes);
    const int warp = warp_index(), slot = blockIdx.y;
    pdl_begin(args.constant && !args.ids);
    const int expert = args.ids ? args.ids[slot] : 0;

    struct Tile {
        int matrix, first_row;
    };
    const auto locate = [&](int tile) {
        const int matrix = kGated ? 0 : (tile >= args.ends[0]) + (tile >= args.ends[1]);
        return Tile{matrix, (tile - (matrix ? args.ends[matrix - 1] : 0)) * args.tile_rows};
    };
    // The last warp loads, since the first ones have rows to finish.
    const auto request = [&](int tile, int stage) {
        if (warp == kWarps - 1 && tile < tiles) {
            const Tile at = locate(tile);
#pragma unroll
            for (int side = 0; side <= kGated; ++side) {
                const Matrix & matrix = args.matrices[at.matrix + side];
                transfers[stage].copy(weights + (stage * tile_blocks + side * side_blocks) * kBlockBytes,
                                      matrix.row(expert, at.first_row),
                                      min(args.tile_rows, matrix.rows - at.first_row) * matrix.row_bytes());
            }
            transfers[stage].commit();
        }
    };
    if (warp == kWarps - 1 && threadIdx.x % 32 < 2) {
        transfers[threadIdx.x % 32].init();
    }
    __syncwarp();
    request(blockIdx.x, 0);
    request(blockIdx.x + gridDim.x, 1);

    // The row that this thread helps to finish.
    struct Row {
        int start, blocks; // in the tile; no blocks if there is no such row
        int matrix, index;
        RowTerms terms;
    };
    const auto find_row = [&](int tile) {
        const Tile at = locate(tile);
        const int group = threadIdx.x / kRowLanes, side = kGated ? group % 2 : 0, in_tile = kGated ? group / 2 : group;
        const Matrix & matrix = args.matrices[at.matrix + side];
        Row row{side * side_blocks + in_tile * blocks, 0, at.matrix, at.first_row + in_tile};
        if (tile < tiles && in_tile < args.tile_rows && row.index < matrix.rows) {
            row.blocks = blocks;
            row.terms = RowTerms(matrix, expert, row.index);
        }
        return row;
    };
    const bool finishes = 32 * warp < args.tile_rows * (1 + kGated) * kRowLanes;
    const RowPlace first_place(blocks);
    Row row = find_row(blockIdx.x);
    input.fetch_norm_weight();
    pdl_wait();
    input.load(slot * args.input_stride);
    __syncthreads();

#pragma unroll 1
    for (int tile = blockIdx.x, turn = 0; tile < tiles; tile += gridDim.x, ++turn) {
        const int stage = turn % 2;
        if (finishes && turn > 0) {
            row = find_row(tile);
        }
        const Merge & merge = args.merges[row.matrix];
        const float residual = !kGated && row.blocks && merge.residual ? merge.residual[row.index] : 0.0f;
        float2 * const totals = all_totals + stage * tile_blocks;
        RowPlace place = first_place;
        transfers[stage].wait(turn / 2 % 2);
#pragma unroll 2
        for (int block = threadIdx.x; block < tile_blocks; block += kThreads) {
            totals[block] =
                block_totals(weights + stage * tile_blocks * kBlockBytes, block, input.blocks()[place.next()]);
        }
        __syncthreads();
        request(tile + 2 * gridDim.x, stage);
        if (finishes) {
            const float sum = row_sum(totals + row.start, row.blocks);
            // Stock rounds a lone product's scaled sum, as fma(sum, scale, 0), before it adds a bias.
            const float value = kGated ? gated(sum, row.terms)
                                       : apply(merge, fmaf(sum, row.terms.scale, 0.0f) + row.terms.bias, residual);
            if (row.blocks && threadIdx.x % (kRowLanes * (1 + kGated)) == 0) {
                merge.out[slot * args.matrices[0].rows + row.index] = value;
            }
        }
    }
}

void matvec(const Queue & queue, const MatvecArgs & args) {
    const int sms = std::max(1, queue.device.sm_count / args.slots), sides = 1 + args.gated;
    const Matrix & first = args.matrices[0];
    MatvecLaunch plan{args};
    const auto count_tiles = [&](int tile_rows) {
        plan.tile_rows = tile_rows;
        for (int i = 0, tiles = 0; i < 3; ++i) {
            plan.ends[i] = tiles += args.gated && i ? 0 : ceil_div(args.matrices[i].rows, tile_rows);
        }
        return plan.ends[2];
    };
    // One tile for each SM if that fits, or else the fewest turns, with tiles no larger than those need.
    const int single = most_tile_rows(queue.device, args.input, sides, 1);
    const int streamed = most_tile_rows(queue.device, args.input, sides, 2);
    plan.stages = count_tiles(single) <= sms ? 1 : 2;
    const int turns = plan.stages == 1 ? 1 : ceil_div(count_tiles(streamed), sms);
    for (int rows = row_step(first.width); count_tiles(rows) > turns * sms;) {
        rows += row_step(first.width);
    }
    const size_t tile_bytes = size_t(plan.tile_rows) * sides * first.blocks() * kHeldBlockBytes;
    size_t bytes = kHeaderBytes + args.input.shared_bytes() + plan.stages * tile_bytes;
    // After a stock kernel some SMs are busy, and the rest would each take two blocks, unless two do not fit.
    if (!args.gated && plan.stages == 1) {
        bytes = std::max(bytes, queue.device.shared_bytes / 2 + 1024);
    }
    launch(queue, args.gated ? matvec_tiles<true> : matvec_tiles<false>, dim3(sms, args.slots), kThreads, bytes, plan);
}

} // namespace flashrt::one_token
