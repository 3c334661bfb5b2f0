// Matmul for many tokens on mma.sync, dense and grouped.
//
// A warp decodes 16 rows of weights into registers, once, and multiplies them by all of the block's columns. Raw
// weights come a piece of kSlotBlocks at a time, and activations a block of 64 at a time, each into one of two buffers.
#pragma once

#include "core/launch.cuh"
#include "kernels/formats/list.h"
#include "kernels/matmul/narrow_epilogue.cuh"
#include "kernels/matmul/tiled.h"

namespace flashrt::batched {
namespace tiled {

constexpr int kRows = TiledArgs::kRows, kThreads = 32 * TiledArgs::kWarps;
constexpr int kColumnPieces = kBlockValues / 8; // of 16 bytes
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
constexpr int kBlocksPerSm = 2;
#else
constexpr int kBlocksPerSm = 1; // shared memory holds no more, so registers need not spill
#endif

using Sums = float[kWideGroup / 8][4];
using Inputs = uint4[kWideGroup][kColumnPieces]; // piece p of column c lies at p ^ c % 8

template <typename F>
struct Shared {
    static constexpr int kPieceBytes = F::kChunkBytes * F::kSlotBlocks / kChunkBlocks;
    // A copy starts on 16 bytes. An odd multiple of 16 makes no bank conflicts.
    static constexpr int kRowBytes = round_up(kPieceBytes + 16 - F::kAlignment, 16) | 16;

    union {
        struct {
            alignas(16) char weights[2][kRows][kRowBytes]; // a format may read one word too far
            Inputs inputs[2];
        } operands;
        float sums[kWideGroup][kRows + 4];
    };
    int32_t columns[kWideGroup]; // tokens or pairs
};

// What a block computes.
struct Tile {
    const Product & product;
    int expert, first_row;

    // Rows past the matrix's end repeat its last, and their sums are dropped.
    __device__ const uint8_t * row(int index) const {
        const int rows = TiledArgs::output_rows(product);
        const Weights & matrix = index < rows ? product.matrix : product.up;
        return matrix.row(expert, min(first_row + (index & (rows - 1)), matrix.rows - 1));
    }
};

__device__ __forceinline__ int skew(const uint8_t * bytes) {
    return reinterpret_cast<uintptr_t>(bytes) % 16;
}

// One block of 64 of the lane's two rows. Columns from `count` on hold anything, and their sums are dropped.
template <bool kFull, typename Words>
__device__ __forceinline__ void multiply(Sums & sums, const Words (&words)[2], const Inputs & inputs, int count) {
    const int lane = threadIdx.x % 32;
    const uint4 upper[2] = {words[0].decode(0), words[0].decode(1)},
                lower[2] = {words[1].decode(0), words[1].decode(1)};
#pragma unroll
    for (int first = 0; first < kWideGroup / 8; first += 2) {
        if (kFull || 8 * first < count) {
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                const int n = first + step % 2, half = step / 2;
                const uint4 &a = upper[half], &b = lower[half];
                const uint4 x = load_tiles<false>(&inputs[8 * n + lane % 8][(4 * half + lane / 8) ^ lane % 8]);
                mma_bf16(sums[n], {a.x, b.x, a.y, b.y}, x.x, x.y);
                mma_bf16(sums[n], {a.z, b.z, a.w, b.w}, x.z, x.w);
            }
        }
    }
}

template <typename F>
__device__ __forceinline__ void sum_tile(Sums & sums, Shared<F> & shared, const Tile & tile, int count) {
    constexpr int kPieceBytes = Shared<F>::kPieceBytes, kCopiedColumns = kThreads / kColumnPieces;
    const Weights & matrix = tile.product.matrix;
    auto & weights = shared.operands.weights;
    auto & inputs = shared.operands.inputs;

    // Two threads copy a row of weights, and eight a column of activations.
    const uint8_t * const copied_row = tile.row(threadIdx.x / 2);
    const auto request_weights = [&](int piece) {
        const uint8_t * from = copied_row + piece * kPieceBytes;
        if (const int bytes = min(kPieceBytes, matrix.row_bytes - piece * kPieceBytes); bytes > 0) {
            copy_async(weights[piece % 2][threadIdx.x / 2], from - skew(from), skew(from) + bytes, threadIdx.x % 2, 2);
        }
        commit_copies();
    };
    const int first_column = threadIdx.x / kColumnPieces, part = threadIdx.x % kColumnPieces;
    const uint4 * in[kWideGroup / kCopiedColumns];
#pragma unroll
    for (int i = 0; i < kWideGroup / kCopiedColumns; ++i) {
        const size_t row = shared.columns[first_column + i * kCopiedColumns] / max(tile.product.pairs_per_row, 1);
        in[i] = reinterpret_cast<const uint4 *>(tile.product.in + row * staged_width(matrix.width)) + part;
    }
    const auto request_inputs = [&](int block) {
#pragma unroll
        for (int i = 0; i < kWideGroup / kCopiedColumns; ++i) {
            if (const int column = first_column + i * kCopiedColumns; column < count && block < matrix.blocks()) {
                copy_async(&inputs[block % 2][column][part ^ column % 8], in[i] + block * kColumnPieces);
            }
        }
        commit_copies();
    };

    const int own_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    const int skews[2] = {skew(tile.row(own_row)), skew(tile.row(own_row + 8))};
    request_weights(0);
    request_inputs(0);
#pragma unroll 1
    for (int block = 0; block < matrix.blocks(); ++block) {
        const int piece = block / F::kSlotBlocks, place = block % F::kSlotBlocks;
        place == 1 ? await_copies<1>() : await_copies<0>(); // there, the last request was for the next piece
        __syncthreads();
        request_inputs(block + 1);
        if (place == 0) {
            request_weights(piece + 1);
        }
        const auto load = [&](int i) {
            return F::load(weights[piece % 2][own_row + 8 * i] + (skews[i] + piece * kPieceBytes) % 16, place,
                           threadIdx.x % 4);
        };
        const decltype(load(0)) words[2] = {load(0), load(1)};
        count > kWideGroup - 16 ? multiply<true>(sums, words, inputs[block % 2], count)
                                : multiply<false>(sums, words, inputs[block % 2], count);
    }
}

template <typename F>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) matmul_rows(const __grid_constant__ TiledArgs args) {
    extern __shared__ __align__(16) char memory[];
    Shared<F> & shared = *reinterpret_cast<Shared<F> *>(memory);
    const int which = (int(blockIdx.x) >= args.first_blocks[1]) + (int(blockIdx.x) >= args.first_blocks[2]);
    const Product & product = args.products[which];
    const bool routed = product.pairs_per_row != 0;
    // Dense blocks that read the same weights are neighbours, and so are routed ones that read the same columns.
    const int block = blockIdx.x - args.first_blocks[which];
    const int inner = routed ? TiledArgs::row_tiles(product) : args.column_tiles(product);
    const int row_tile = routed ? block % inner : block / inner, column_tile = routed ? block / inner : block % inner;
    pdl_wait();

    const Groups & groups = args.groups;
    if (routed && column_tile >= __ldcg(groups.counts + groups.experts)) {
        return;
    }
    const Groups::Head head = routed ? groups.heads[column_tile] : Groups::Head{0, column_tile * kWideGroup};
    const int count = min((routed ? __ldcg(groups.counts + head.expert) : args.tokens) - head.first, kWideGroup);
    if (threadIdx.x < kWideGroup) {
        const int place = head.first + min(int(threadIdx.x), count - 1);
        shared.columns[threadIdx.x] =
            routed ? __ldcg(groups.members + size_t(head.expert) * groups.pairs + place) : place;
    }
    __syncthreads();

    const int output_rows = TiledArgs::output_rows(product), first_row = row_tile * output_rows;
    Sums sums = {};
    sum_tile(sums, shared, {product, head.expert, first_row}, count);

    __syncthreads(); // the sums take the operands' place
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kWideGroup / 2; ++i) {
        shared.sums[i / 4 * 8 + 2 * t + i % 2][threadIdx.x / 32 * 16 + i % 4 / 2 * 8 + g] = sums[i / 4][i % 4];
    }
    __syncthreads();

    const Epilogue epilogue(product, head.expert, F::kGain);
    const int row = 4 * threadIdx.x % output_rows;
#pragma unroll 1
    for (int column = 4 * threadIdx.x / output_rows; column < count; column += 4 * kThreads / output_rows) {
        const auto span = [&](int at) { return *reinterpret_cast<const Span<4> *>(&shared.sums[column][at]); };
        if (first_row + row < product.matrix.rows) {
            epilogue.store(shared.columns[column], first_row + row, span(row),
                           product.up.data ? span(row + output_rows) : Span<4>{}, true);
        }
    }
}

} // namespace tiled

template <typename F>
void launch_tiled(const Queue & queue, const Grid & grid, const TiledArgs & args) {
    if constexpr (F::kDecodes) {
        launch_with<tiled::Shared<F>, TiledArgs::kRoom>(queue, grid, tiled::matmul_rows<F>, args);
    }
}

} // namespace flashrt::batched
