// Matmul for few tokens, dense and grouped. Weights are the wide operand of the MMA, tokens the narrow one.
//
// This is a streaming problem. A block asks for all of its weights at once, and several blocks share an SM, so that
// most of shared memory is always in flight. A block's warps split K into chunks; each reads its own activations
// straight from L2. In a chunk, lane 4g + t takes block t of a run of neighbouring rows, which is one bulk copy.
#pragma once

#include "core/launch.cuh"
#include "kernels/formats/list.h"
#include "kernels/matmul/narrow.h"
#include "kernels/matmul/narrow_epilogue.cuh"
#include "kernels/moe/groups.cuh"
#include "kernels/ptx/transfer.cuh"

namespace flashrt::batched {
namespace narrow {

constexpr int kWarps = NarrowShape::kWarps;

struct Header {
    Transfer transfers[2];
    int32_t columns[32];
};

template <typename F, int kRowTiles, int kColumnTiles>
struct Shape {
    static constexpr NarrowShape shape() { return {kRowTiles, kColumnTiles}; }
    static constexpr int kRun = shape().run(), kColumns = shape().columns();
    static constexpr int kSumStride = shape().sum_stride(), kWarpSums = shape().warp_sums();
    static constexpr int kSlabBytes = kWarps * F::kChunkBytes;
    // Words of activations in flight.
    static constexpr int kAhead = kColumnTiles > 1        ? (kRowTiles == 1 ? 4 : 2)
                                  : !formats::kTunedLoads ? 4
                                  : kRowTiles == 1        ? 8
                                                          : F::kWordsAhead;
    static constexpr int kTogether = formats::kTunedLoads ? F::words_together(kRowTiles * kColumnTiles) : 8;
    static constexpr int kMostBlocks = (kColumnTiles == 4                        ? 2
                                        : kColumnTiles == 1 && F::kRowTiles == 4 ? 4
                                                                                 : 3) -
                                       kRowTiles / 4 - (F::kSharedBytes && kColumnTiles == 2 && kRowTiles == 2);
    static constexpr int kBlocksPerSm = blocks_per_sm(kMostBlocks, shape().rows() * kSlabBytes);

    // Words that come from the same bytes are decoded close together.
    static constexpr int word(int step) { return F::kSharedBytes ? step / 4 * 2 + step / 2 % 2 * 4 + step % 2 : step; }

    // How far past 16 bytes a row starts.
    static __device__ __forceinline__ uint32_t skew(const Weights & matrix, int expert, int row) {
        return F::kAlignment == 16 ? 0 : uint32_t(expert * matrix.rows + row) * matrix.row_bytes % 16;
    }
};

// Warp w copies run w of each set of warps that share rows.
template <typename S>
__device__ __forceinline__ void request_slab(const Product & product, const NarrowTiling & tiling, int expert,
                                             int first_row, int slab, int warp, char * stage, Transfer & transfer) {
    const bool up = product.up.data && warp >= kWarps / 2;
    const Weights & matrix = up ? product.up : product.matrix;
    const int row = first_row + (up ? warp - kWarps / 2 : warp) * S::kRun, row_bytes = matrix.row_bytes;
    const uint8_t * from = matrix.row(expert, row);
    char * to = stage + warp * tiling.run_stride;
    if (tiling.slabs == 1) {
        const int set_rows = S::shape().output_rows(product), set_stride = 8 * tiling.run_stride;
        const int rows = min(matrix.rows - row, set_rows * kWarps >> tiling.k_shift),
                  skew = S::skew(matrix, expert, row);
#pragma unroll 1
        for (int left = rows; left > 0; left -= set_rows, from += set_rows * row_bytes, to += set_stride) {
            transfer.copy(to, from - skew, skew + min(S::kRun, left) * row_bytes);
        }
    } else {
        const int rows = min(S::kRun, matrix.rows - row), bytes = min(S::kSlabBytes, row_bytes - slab * S::kSlabBytes);
#pragma unroll 1
        for (int i = 0; i < rows; ++i) {
            const int skew = S::skew(matrix, expert, row + i);
            transfer.copy(to + i * tiling.row_stride, from + (i * row_bytes + slab * S::kSlabBytes - skew),
                          skew + bytes);
        }
    }
    transfer.commit();
}

template <typename F, int kRowTiles, int kColumnTiles>
__global__ void __launch_bounds__(32 * kWarps, Shape<F, kRowTiles, kColumnTiles>::kBlocksPerSm)
    matmul_tile(const __grid_constant__ NarrowArgs args) {
    using S = Shape<F, kRowTiles, kColumnTiles>;
    extern __shared__ __align__(16) char shared[];
    Header & header = *reinterpret_cast<Header *>(shared);
    char * const weights = shared + NarrowShape::kHeaderBytes;

    const int which =
        (int(blockIdx.x) >= args.tilings[1].first_block) + (int(blockIdx.x) >= args.tilings[2].first_block);
    const Product & product = args.products[which];
    const NarrowTiling & tiling = args.tilings[which];
    const bool routed = product.pairs_per_row != 0;
    // Blocks that read the same weights are neighbours.
    const uint32_t block = blockIdx.x - tiling.first_block, inner = routed ? tiling.row_tiles : tiling.column_tiles;
    const int row_tile = routed ? block % inner : block / inner, column_tile = routed ? block / inner : block % inner;
    pdl_begin(args.follows_matmul || (args.constant && !routed));

    Groups::Head head{0, column_tile * S::kColumns};
    const bool unused = routed && !find_head<S::kColumns>(args.groups, column_tile, head);
    if (threadIdx.x < 2) {
        header.transfers[threadIdx.x].init(kWarps);
    }
    __syncthreads();
    if (__shfl_sync(kAllLanes, unused, 0)) {
        return pdl_end(args.beside_matmul);
    }

    const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int expert = __shfl_sync(kAllLanes, head.expert, 0);
    const int k_shift = tiling.k_shift, k_warps = 1 << k_shift, blocks = product.matrix.blocks();
    const int warp_rows = S::shape().output_rows(product), block_rows = warp_rows * kWarps >> k_shift;
    const auto stage = [&](int slab) { return weights + (slab & (tiling.depth - 1)) * 8 * tiling.run_stride; };
    const auto request = [&](int slab) {
        request_slab<S>(product, tiling, expert, row_tile * block_rows, slab, warp, stage(slab),
                        header.transfers[slab % 2]);
    };

    // These loads go first, since the activations' addresses wait for them.
    int columns[kColumnTiles], count = routed ? __ldcg(args.groups.counts + expert + threadIdx.y) : args.tokens;
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
        columns[n] = head.first + 8 * n + g;
        if (routed) {
            columns[n] = __ldcg(args.groups.members +
                                uint32_t(expert * args.groups.pairs + min(columns[n], args.groups.pairs - 1)));
        }
    }
#pragma unroll 1
    for (int slab = 0; slab < tiling.depth; ++slab) {
        request(slab);
    }
    const Epilogue epilogue(product, expert, F::kGain);
    pdl_wait_unless(args.beside_matmul);

    // A missing token repeats the first, and its sums are dropped.
    count = min(count - head.first, S::kColumns);
    const int first_column = __shfl_sync(kAllLanes, columns[0], 0);
    const uint4 * in[kColumnTiles];
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
        const uint32_t column = 8 * n + g < count ? columns[n] : first_column;
        const uint32_t row = product.pairs_per_row > 1 ? column / product.pairs_per_row : column;
        in[n] = reinterpret_cast<const uint4 *>(product.in) + row * uint32_t(staged_width(product.matrix.width) / 8);
        if (warp == 0 && t == 0) {
            header.columns[8 * n + g] = column;
        }
    }

    const int own_row = row_tile * block_rows + (warp >> k_shift) * warp_rows + (product.up.data ? g % 4 : g) * S::kRun;
    float sums[kRowTiles][kColumnTiles][4] = {};
    const int turns = ceil_div(blocks, kChunkBlocks * kWarps);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
        const int chunk = turn * kWarps + (warp & (k_warps - 1)), slab = tiling.slabs > 1 ? turn : 0;
        if (chunk * kChunkBlocks < blocks) {
            // A missing block repeats the chunk's first, with activations of zero.
            const bool present = chunk * kChunkBlocks + t < blocks;
            uint4 x[S::kAhead][kColumnTiles];
            const auto load = [&](int step) {
#pragma unroll
                for (int n = 0; n < kColumnTiles; ++n) {
                    x[step % S::kAhead][n] = present ? (in[n] + (chunk * 32 + t))[S::word(step) * 4] : uint4{};
                }
            };
#pragma unroll
            for (int step = 0; step < S::kAhead; ++step) {
                load(step);
            }
            const char * run = stage(slab) + ((warp >> k_shift) * 8 + g) * tiling.run_stride +
                               (chunk - slab * kWarps) * F::kChunkBytes;
            const char * rows[S::kRun];
#pragma unroll
            for (int i = 0; i < S::kRun; ++i) {
                rows[i] =
                    run + i * tiling.row_stride + S::skew(product.matrix, expert, own_row + (tiling.slabs > 1 ? i : 0));
            }
            header.transfers[slab % 2].wait(slab / 2 % 2);
#pragma unroll
            for (int step = 0; step < 8; ++step) {
                const auto decode = [&](int i) {
                    return F::load(rows[i], present ? t : 0, S::word(step) % 4).decode(S::word(step) / 4);
                };
#pragma unroll
                for (int m = 0; m < kRowTiles; ++m) {
                    const uint4 upper = decode(2 * m), lower = decode(2 * m + 1);
#pragma unroll
                    for (int n = 0; n < kColumnTiles; ++n) {
                        const uint4 & b = x[step % S::kAhead][n];
                        mma_bf16(sums[m][n], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
                        mma_bf16(sums[m][n], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
                    }
                }
                if (S::kTogether < 8 && (step + 1) % S::kTogether == 0) {
                    __syncwarp(); // no word of shared memory stays in a register across this
                }
                if (step + S::kAhead < 8) {
                    load(step + S::kAhead);
                }
            }
        }
        if (turn + tiling.depth < tiling.slabs) {
            __syncthreads();
            request(turn + tiling.depth);
        }
    }

    __syncthreads(); // the sums take the weights' place
    float * const all_sums = reinterpret_cast<float *>(weights);
#pragma unroll
    for (int n = 0; n < 2 * kColumnTiles; ++n) {
        float * to = all_sums + warp * S::kWarpSums + (n / 2 * 8 + 2 * t + n % 2) * S::kSumStride + g * S::kRun;
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) {
            reinterpret_cast<float2 *>(to)[m] = {sums[m][n / 2][n % 2], sums[m][n / 2][n % 2 + 2]};
        }
    }
    __syncthreads();

    // With few sums to finish, one for each thread ends soonest.
    constexpr int kSpan = kColumnTiles == 1 ? 1 : 4;
    const int span_shift = __ffs(block_rows / kSpan) - 1, row_shift = __ffs(warp_rows) - 1;
#pragma unroll 1
    for (int item = threadIdx.x; item >> span_shift < count; item += 32 * kWarps) {
        const int column = item >> span_shift, row = kSpan * item & (block_rows - 1);
        const float * first =
            all_sums + (row >> row_shift << k_shift) * S::kWarpSums + column * S::kSumStride + (row & (warp_rows - 1));
        const auto total = [&](int offset) {
            Span<kSpan> sum{};
#pragma unroll
            for (int k = 0; k < kWarps; ++k) {
                if (k < k_warps) {
                    sum += *reinterpret_cast<const Span<kSpan> *>(first + offset + k * S::kWarpSums);
                }
            }
            return sum;
        };
        if (row_tile * block_rows + row < product.matrix.rows) {
            epilogue.store(header.columns[column], row_tile * block_rows + row, total(0),
                           product.up.data ? total(warp_rows) : Span<kSpan>{});
        }
    }
    pdl_end(args.beside_matmul);
}

template <typename F, int kColumnTiles, int kRowTiles = NarrowShape::most_row_tiles(F::kRowTiles, kColumnTiles)>
void launch_rows(const Queue & queue, const Grid & grid, const NarrowArgs & args) {
    if constexpr (kRowTiles > 1 && kColumnTiles < 4) {
        if (args.shape.row_tiles < kRowTiles) {
            return launch_rows<F, kColumnTiles, kRowTiles / 2>(queue, grid, args);
        }
    }
    launch_kernel(queue, grid, matmul_tile<F, kRowTiles, kColumnTiles>, args);
}

} // namespace narrow

template <typename F>
void launch_narrow(const Queue & queue, const Grid & grid, const NarrowArgs & args) {
    using namespace narrow;
    if constexpr (F::kDecodes) {
        const int columns = args.shape.column_tiles;
        (columns == 1 ? launch_rows<F, 1> : columns == 2 ? launch_rows<F, 2> : launch_rows<F, 4>)(queue, grid, args);
    }
}

} // namespace flashrt::batched
