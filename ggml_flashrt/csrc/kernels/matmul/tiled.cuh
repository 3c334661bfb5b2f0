// Matmul for many tokens on mma.sync, dense and grouped.
//
// A warp decodes 16 rows of weights into registers, once, and multiplies them by all of the block's columns. Raw
// weights come a piece of kSlotBlocks at a time, which the warp moves to registers to make room for the next.
// Activations come a step of one or two blocks of 64 at a time, into one of two buffers.
#pragma once

#include "core/launch.cuh"
#include "kernels/formats/list.h"
#include "kernels/matmul/narrow_epilogue.cuh"
#include "kernels/matmul/tiled.h"
#include "kernels/moe/groups.cuh"

namespace flashrt::batched {
namespace tiled {

constexpr int kRows = TiledArgs::kRows, kThreads = 32 * TiledArgs::kWarps;
constexpr int kColumnPieces = kBlockValues / 8; // of 16 bytes

template <int kColumns>
using Sums = float[kColumns / 8][4];
template <int kColumns>
using Inputs = uint4[kColumns][kColumnPieces]; // piece p of column c lies at p ^ c % 8

template <typename F, int kColumns>
struct Shared {
    static constexpr int kPieceBytes = F::kChunkBytes * F::kSlotBlocks / kChunkBlocks;
    // A copy starts on 16 bytes. An odd multiple of 16 makes no bank conflicts.
    static constexpr int kRowBytes = round_up(kPieceBytes + 16 - F::kAlignment, 16) | 16;
    static constexpr int kStepBlocks = kColumns == TiledArgs::kFewColumns && F::kSlotBlocks > 1 ? 2 : 1;
    static constexpr int kMostBlocks = kColumns == TiledArgs::kFewColumns ? 3 : 2; // by registers

    union {
        struct {
            alignas(16) char weights[kRows][kRowBytes]; // a format may read one word too far
            Inputs<kColumns> inputs[2 * kStepBlocks];
        } operands;
        float sums[kColumns][kRows + 4];
    };
    int32_t columns[kColumns]; // tokens or pairs
};

// One block of 64 of the lane's two rows. Columns from `count` on hold anything, and their sums are dropped.
template <int kColumns, bool kFull, typename Words>
__device__ __forceinline__ void multiply(Sums<kColumns> & sums, const Words (&words)[2],
                                         const Inputs<kColumns> & inputs, int count) {
    const int lane = threadIdx.x % 32;
    const uint4 upper[2] = {words[0].decode(0), words[0].decode(1)},
                lower[2] = {words[1].decode(0), words[1].decode(1)};
#pragma unroll
    for (int first = 0; first < kColumns / 8; first += 2) {
        if (kFull || first == 0 || 8 * first < count) {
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

// Brings a block's operands to shared memory. Each request is one group of copies.
template <typename F, int kColumns>
class Loader {
    using S = Shared<F, kColumns>;
    static constexpr int kCopiedColumns = kThreads / kColumnPieces;

public:
    __device__ Loader(S & shared, const Product & product, int expert, int first_row)
        : shared_(shared), product_(product), row_bytes_(product.matrix.row_bytes) {
        const int output_rows = TiledArgs::output_rows(product), index = 16 * warp_index();
        const Weights & matrix = index < output_rows ? product.matrix : product.up;
        const int row = first_row + (index & (output_rows - 1));
        const uint8_t * const first = matrix.row(expert, row);
        skew_ = reinterpret_cast<uintptr_t>(first) % 16;
        weights_ = first - skew_;
        rows_ = matrix.rows - row;
        landing_ = shared.operands.weights[index];
    }

    // `member` gives a column's token or pair.
    template <typename Member>
    __device__ __forceinline__ void find_columns(Member member) {
#pragma unroll
        for (int i = 0; i < kColumns / kCopiedColumns; ++i) {
            const int found = member(column(i));
            in_[i] = uint32_t(found) / max(product_.pairs_per_row, 1) * (staged_width(product_.matrix.width) / 8);
            if (part() == 0) {
                shared_.columns[column(i)] = found;
            }
        }
    }

    // A warp copies the rows that it decodes, each with half of its lanes. Past the matrix's end, rows hold anything.
    __device__ __forceinline__ void request_weights(int piece) const {
        static_assert(S::kRowBytes <= 16 * 16 + 16);
        const int odd = threadIdx.x % 32 / 16, at = threadIdx.x % 16 * 16;
        const int bytes = min(row_bytes_ - piece * S::kPieceBytes, S::kPieceBytes), rows = bytes > 0 ? rows_ - odd : 0;
        const uint32_t to = shared_address(landing_) + odd * S::kRowBytes + at;
        uint32_t from = offset(odd, piece) + at;
#pragma unroll
        for (int row = 0; row < 16; row += 2, from += 2 * row_bytes_) {
            copy_async_if((row < rows) & (at - bytes < skew(from)), to + row * S::kRowBytes,
                          weights_ + (from - skew(from)));
        }
        commit_copies();
    }

    // Where the piece of one of the warp's rows has landed.
    __device__ __forceinline__ const char * weights(int row, int piece) const {
        return landing_ + row * S::kRowBytes + skew(offset(row, piece));
    }

    // Eight threads copy a column.
    __device__ __forceinline__ void request_inputs(uint32_t first_block, int blocks, int count) const {
        const uint4 * in = reinterpret_cast<const uint4 *>(product_.in) + part();
        const uint32_t to = shared_address(
            &shared_.operands.inputs[first_block % (2 * S::kStepBlocks)][column(0)][part() ^ column(0) % 8]);
#pragma unroll
        for (int step = 0; step < S::kStepBlocks; ++step) {
            const int columns = first_block + step < blocks ? count : 0;
#pragma unroll
            for (int i = 0; i < kColumns / kCopiedColumns; ++i) {
                copy_async_if(column(i) < columns, to + (step * kColumns + i * kCopiedColumns) * 16 * kColumnPieces,
                              in + (in_[i] + (first_block + step) * kColumnPieces));
            }
        }
        commit_copies();
    }

private:
    static __device__ int column(int i) { return threadIdx.x / kColumnPieces + i * kCopiedColumns; }
    static __device__ int part() { return threadIdx.x % kColumnPieces; }
    static __device__ int skew(uint32_t offset) { return F::kAlignment == 16 ? 0 : offset % 16; }

    __device__ uint32_t offset(int row, int piece) const { return skew_ + row * row_bytes_ + piece * S::kPieceBytes; }

    S & shared_;
    const Product & product_;
    const uint8_t * weights_; // the warp's first row starts `skew_` bytes past this
    int row_bytes_, skew_, rows_;
    char * landing_;
    uint32_t in_[kColumns / kCopiedColumns]; // where each column starts, in 16 bytes
};

template <bool kFull, typename F, int kColumns>
__device__ __forceinline__ void sum_tile(Sums<kColumns> & sums, const Shared<F, kColumns> & shared,
                                         const Loader<F, kColumns> & loader, int blocks, int count) {
    using S = Shared<F, kColumns>;
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll 1
    for (uint32_t piece = 0; piece * F::kSlotBlocks < blocks; ++piece) {
        decltype(F::load(nullptr, 0, 0)) words[F::kSlotBlocks][2];
#pragma unroll
        for (int place = 0; place < F::kSlotBlocks; ++place) {
            const uint32_t block = piece * F::kSlotBlocks + place;
            if (place > 0 && block >= blocks) {
                break;
            }
            if (place % S::kStepBlocks == 0) {
                place == S::kStepBlocks ? await_copies<1>() : await_copies<0>(); // there, all but the next piece
                __syncthreads();
                loader.request_inputs(block + S::kStepBlocks, blocks, count);
            }
            if (place == 0) {
#pragma unroll
                for (int i = 0; i < 2 * F::kSlotBlocks; ++i) {
                    words[i / 2][i % 2] = F::load(loader.weights(g + i % 2 * 8, piece), i / 2, t);
                }
                __syncwarp();
                loader.request_weights(piece + 1);
            }
            multiply<kColumns, kFull>(sums, words[place], shared.operands.inputs[block % (2 * S::kStepBlocks)], count);
        }
    }
}

template <typename F, int kColumns>
__global__ void __launch_bounds__(kThreads,
                                  blocks_per_sm(Shared<F, kColumns>::kMostBlocks, sizeof(Shared<F, kColumns>)))
    matmul_rows(const __grid_constant__ TiledArgs args) {
    extern __shared__ __align__(16) char memory[];
    auto & shared = *reinterpret_cast<Shared<F, kColumns> *>(memory);
    const int which = (int(blockIdx.x) >= args.first_blocks[1]) + (int(blockIdx.x) >= args.first_blocks[2]);
    const Product & product = args.products[which];
    const bool routed = product.pairs_per_row != 0;
    // Dense blocks that read the same weights are neighbours, and so are routed ones that read the same columns.
    const int block = blockIdx.x - args.first_blocks[which];
    const int inner = routed ? TiledArgs::row_tiles(product) : args.column_tiles(product);
    const int row_tile = routed ? block % inner : block / inner, column_tile = routed ? block / inner : block % inner;
    pdl_wait();

    const Groups & groups = args.groups;
    Groups::Head head{0, column_tile * kColumns};
    if (routed && !find_head<kColumns>(groups, column_tile, head)) {
        return;
    }
    const int output_rows = TiledArgs::output_rows(product), first_row = row_tile * output_rows;
    Loader<F, kColumns> loader(shared, product, head.expert, first_row);
    loader.request_weights(0);
    const int blocks = product.matrix.blocks();
    const int count = min((routed ? __ldcg(groups.counts + head.expert) : args.tokens) - head.first, kColumns);
    loader.find_columns([&](int column) {
        const int place = head.first + column;
        return routed ? __ldcg(groups.members + size_t(head.expert) * groups.pairs + min(place, groups.pairs - 1))
                      : place;
    });
    loader.request_inputs(0, blocks, count);

    Sums<kColumns> sums = {};
    count > kColumns - 16 ? sum_tile<true>(sums, shared, loader, blocks, count)
                          : sum_tile<false>(sums, shared, loader, blocks, count);

    const Epilogue epilogue(product, head.expert, F::kGain);
    __syncthreads(); // the sums take the operands' place
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
        shared.sums[i / 4 * 8 + 2 * t + i % 2][threadIdx.x / 32 * 16 + i % 4 / 2 * 8 + g] = sums[i / 4][i % 4];
    }
    __syncthreads();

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

template <typename F, int kColumns>
void launch_columns(const Queue & queue, const Grid & grid, const TiledArgs & args) {
    launch_with<Shared<F, kColumns>, TiledArgs::kRoom>(queue, grid, matmul_rows<F, kColumns>, args);
}

} // namespace tiled

template <typename F>
void launch_tiled(const Queue & queue, const Grid & grid, const TiledArgs & args) {
    if constexpr (F::kDecodes) {
        args.columns == TiledArgs::kFewColumns ? tiled::launch_columns<F, TiledArgs::kFewColumns>(queue, grid, args)
                                               : tiled::launch_columns<F, TiledArgs::kManyColumns>(queue, grid, args);
    }
}

} // namespace flashrt::batched
