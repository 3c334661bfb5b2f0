// The frame of the wide matmuls that decode weights, dense and grouped. One warp copies raw weights and two fetch
// activations, all running ahead into the next tile. What the consumers do with them is left to a `Math`, which has:
//
//   Format     that of the weights
//   kScaled    whether each 32 activations come with a scale
//   kGain      what its sums are too small by
//   multiply   (sums, feed): adds up a tile, and empties its slots
#pragma once

#include "core/launch.cuh"
#include "kernels/formats/list.h"
#include "kernels/matmul/wide_tiles.cuh"
#include "kernels/ptx/boxes.cuh"

namespace flashrt::sm90 {

using batched::kChunkBlocks;
using batched::staged_width;

// A box is a piece of each of some rows that lie four apart, so a lane's four rows come in four boxes. Rows that lie
// four apart may differ in their alignment; even and odd ones then have boxes of their own. A box starts on 16 bytes,
// and is wider if its pieces do not. Its width is an odd multiple of 16 where it can be, which spreads the banks.
template <typename F>
struct WeightBoxes {
    static constexpr int kApart = Tiling::rows_together(F::kAlignment), kRows = kTileRows / 2 / kApart,
                         kCount = kTileRows / kRows;
    static constexpr int kPieceBytes = F::kChunkBytes * F::kSlotBlocks / kChunkBlocks;

    static constexpr int width(int row_bytes) {
        return (row_bytes | kPieceBytes) % 16 ? round_up(kPieceBytes + 16 - F::kAlignment, 16) : kPieceBytes | 16;
    }

    static constexpr int kMostBytes = kRows * width(F::kAlignment);
};

// An input slot holds one block of K, or several for a narrow tile. Their scales, if any, follow them.
constexpr int kSlotValueBytes = kWideGroup * kRowBytes;
constexpr int kGatherThreads = 64;

constexpr int slot_blocks(int span) {
    return span <= 32 ? 4 : span <= 64 ? 2 : 1;
}

// The rings, and where a consumer's lane finds its rows in a slot of weights.
template <typename F, bool kScaled>
struct Feed {
    using B = WeightBoxes<F>;
    static constexpr int kRoom = Tiling::kSharedBytes - sizeof(TileTables) - 256;
    static constexpr int kWeightBytes = B::kCount * B::kMostBytes;
    static constexpr int kInputBytes = kSlotValueBytes + kScaled * kWideGroup * sizeof(float2);
    static constexpr int kWeightSlots = 3 * kWeightBytes + 5 * kInputBytes <= kRoom ? 3 : 2;
    using WeightRing = Ring<kWeightSlots, kWeightBytes, kScaled>;
    using InputRing = Ring<kWeightSlots * kWeightBytes + 6 * kInputBytes <= kRoom ? 6 : 5, kInputBytes, kScaled>;

    struct Shared {
        char inputs[InputRing::kBytes], weights[WeightRing::kBytes];
        typename InputRing::Barriers input_barriers;
        typename WeightRing::Barriers weight_barriers;
        TileTables tables;
    };

    static_assert(sizeof(Shared) <= Tiling::kSharedBytes, "configure counts on this");

    InputRing inputs;
    WeightRing weights;
    int blocks = 0, columns = 0; // of the tile
    int starts[4] = {};

    __device__ const char * row(int r) const { return weights.slot() + starts[r]; }

    // Gives back the slot of weights.
    __device__ __forceinline__ void next_weights() {
        weights.advance();
        weights.release_previous();
#pragma unroll
        for (int r = 0; B::kPieceBytes % 16 && r < 4; ++r) {
            starts[r] = (starts[r] & ~15) | ((starts[r] + B::kPieceBytes) & 15);
        }
    }
};

template <typename Math>
using FeedOf = Feed<typename Math::Format, Math::kScaled>;

struct FrameLaunch {
    Boxes weights[3][2]; // of each product's matrix and up, with several rows taken as one
    Boxes inputs[3];     // of a dense product
    Tiling tiling;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Lane b copies box b. Rows past the matrix's end are another expert's or zeros, and their sums are dropped.
template <typename B, typename WeightRing>
__device__ __forceinline__ void copy_weights(const FrameLaunch & args, const Tile & tile, WeightRing & ring) {
    const Product & product = args.tiling.products[tile.product];
    const Weights & matrix = product.matrix;
    const bool glu = product.up.data;
    const int box = threadIdx.x % 32, consumer = box / 4 % 2;
    const int row =
        tile.expert * matrix.rows + tile.row_tile * Tiling::output_rows(product) + (glu ? 0 : consumer * 128);
    const int start = (row_of_four(glu, consumer, box % 4) + box / 8 * 4) * matrix.row_bytes;
    const Boxes & boxes = args.weights[tile.product][glu && box % 4 >= 2];
#pragma unroll 1
    for (int byte = 0; byte < matrix.row_bytes; byte += B::kPieceBytes, ring.advance()) {
        ring.await_empty();
        if (box == 0) {
            ring.full().arrive_expecting(kTileRows * B::width(matrix.row_bytes));
        }
        __syncwarp();
        if (box < B::kCount) {
            boxes.copy(ring.slot() + box * B::kMostBytes, row / B::kApart, (start + byte) & ~15, ring.full());
        }
    }
}

template <typename Inputs>
__device__ __forceinline__ void copy_inputs(const FrameLaunch & args, const Tile & tile, Inputs & ring) {
    const int span = args.tiling.span(tile), together = slot_blocks(span);
    const int blocks = args.tiling.products[tile.product].matrix.blocks();
#pragma unroll 1
    for (int first = 0; first < blocks; first += together, ring.advance()) {
        ring.await_empty();
        if (threadIdx.x == 0) {
            const int count = min(together, blocks - first);
            ring.full().arrive_expecting(count * span * kRowBytes);
#pragma unroll 1
            for (int i = 0; i < count; ++i) {
                args.inputs[tile.product].copy(ring.slot() + i * (kSlotValueBytes / together), tile.first_column,
                                               (first + i) * kRowBytes, ring.full());
            }
        } else {
            ring.full().arrive();
        }
    }
}

// Eight lanes copy a column's block. Columns past the tile's last keep stale values, and their sums are dropped.
template <bool kScaled, int kTogether, typename Inputs>
__device__ __forceinline__ void gather_inputs(const Tiling & tiling, const Tile & tile, Inputs & ring) {
    constexpr int kStep = kGatherThreads / 8, kColumns = kWideGroup / kTogether;
    const Product & product = tiling.products[tile.product];
    const int first_column = threadIdx.x / 8, piece = threadIdx.x % 8;
    uint32_t starts[kColumns / kStep]; // in blocks
#pragma unroll
    for (int i = 0; i < kColumns / kStep; ++i) {
        starts[i] = tiling.owner(tile, first_column + kStep * i);
    }
#pragma unroll
    for (uint32_t & start : starts) {
        start = start / product.pairs_per_row * (staged_width(product.matrix.width) / kBlockValues);
    }
    // Staged rows end on a whole chunk, so a slot's blocks past the last can be read.
#pragma unroll 1
    for (int first = 0; first < product.matrix.blocks(); first += kTogether, ring.advance()) {
        ring.await_empty();
        const uint4 * values = reinterpret_cast<const uint4 *>(product.in) + (8 * first + piece);
        char * to = ring.slot() + swizzled(first_column, piece);
#pragma unroll
        for (int i = 0; i < kColumns / kStep; ++i) {
            if (first_column + kStep * i < tile.columns) {
#pragma unroll
                for (int block = 0; block < kTogether; ++block) {
                    copy_async(to + (block * kColumns + kStep * i) * kRowBytes,
                               values + size_t(starts[i]) * 8 + block * 8);
                }
                if (kScaled && piece < kTogether) {
                    copy_pair_async(reinterpret_cast<float2 *>(ring.slot() + kSlotValueBytes) + piece * kColumns +
                                        first_column + kStep * i,
                                    reinterpret_cast<const float2 *>(product.in_scales) + starts[i] + first + piece);
                }
            }
        }
        ring.full().arrive_after_copies();
    }
}

template <typename F, bool kScaled>
__device__ __forceinline__ void fetch_inputs(const FrameLaunch & args, const Tile & tile, Feed<F, kScaled> & feed) {
    const int together = slot_blocks(args.tiling.span(tile));
    if (!kScaled && !args.tiling.products[tile.product].pairs_per_row) {
        copy_inputs(args, tile, feed.inputs);
    } else if (together == 4) {
        gather_inputs<kScaled, 4>(args.tiling, tile, feed.inputs);
    } else if (together == 2) {
        gather_inputs<kScaled, 2>(args.tiling, tile, feed.inputs);
    } else {
        gather_inputs<kScaled, 1>(args.tiling, tile, feed.inputs);
    }
}

template <typename Math>
__device__ __forceinline__ void consume(const Tiling & tiling, const Tile & tile, FeedOf<Math> & feed,
                                        TileTables & tables) {
    const Product & product = tiling.products[tile.product];
    const Weights & matrix = product.matrix;
    using B = typename FeedOf<Math>::B;
    const int consumer = threadIdx.x / kGroupThreads - 1, four = threadIdx.x % kGroupThreads / 4;
    const int box_row = four / (B::kApart / 4), odd = four % (B::kApart / 4);
    feed.blocks = uniform(matrix.blocks());
    feed.columns = uniform(tile.columns);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
        feed.starts[r] = (8 * odd + 4 * consumer + r) * B::kMostBytes + box_row * B::width(matrix.row_bytes) +
                         (row_of_four(product.up.data, consumer, r) + 4 * odd) * matrix.row_bytes % 16;
    }
    const TileEpilogue epilogue(tiling, tile, {Math::kGain, Math::kGain}, tables);
    with_sums(uniform(tiling.span(tile)), [&](auto sums) {
        Math::multiply(sums, feed);
        batched::Bf16 * const staged = product.staged + batched::staged_position(epilogue.row(), true);
        const uint32_t width = staged_width(matrix.rows);
        epilogue.store(sums, [&](uint32_t owner, int odd_row, float2 values) {
            if constexpr (!Math::kScaled) {
                *reinterpret_cast<nv_bfloat162 *>(staged + size_t(owner) * width +
                                                  batched::staged_position(odd_row, true)) =
                    __float22bfloat162_rn(values);
            }
        });
    });
}

#endif

template <typename Math>
__global__ void __launch_bounds__(kTileThreads, 1)
    weight_tiles([[maybe_unused]] const __grid_constant__ FrameLaunch args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char tile_memory[];
    auto & shared = *reinterpret_cast<typename FeedOf<Math>::Shared *>(tile_memory);
    const Tiling & tiling = args.tiling;
    shared.input_barriers.init(kGatherThreads);
    shared.weight_barriers.init(1);
    pdl_begin(tiling.follows_matmul || (tiling.constant && !tiling.groups.pairs));
    const int tiles = tiling.list(shared.tables), warp = warp_index();

    FeedOf<Math> feed{{shared.inputs, shared.input_barriers}, {shared.weights, shared.weight_barriers}};
    if (warp >= 4) {
        claim_registers<kConsumerRegisters>();
        pdl_wait();
        for (int i = 0; i < tiles; ++i) {
            consume<Math>(tiling, shared.tables.tiles[i], feed, shared.tables);
        }
    } else {
        give_up_registers<kProducerRegisters>();
        if (warp < kGatherThreads / 32) {
            pdl_wait();
            for (int i = 0; i < tiles; ++i) {
                fetch_inputs(args, Tile(shared.tables.tiles[i]), feed);
            }
            commit_copies();
            await_copies<0>();
        } else if (warp == kGatherThreads / 32) {
            for (int i = 0; i < tiles; ++i) {
                copy_weights<typename FeedOf<Math>::B>(args, shared.tables.tiles[i], feed.weights);
            }
        }
    }
#endif
}

template <typename Math>
void launch_weight_tiles(const Queue & queue, const Grid & grid, const batched::WideTiling & args) {
    using B = typename FeedOf<Math>::B;
    FrameLaunch plan{{}, {}, {args}};
    for (int i = 0; i < 3; ++i) {
        const Product & product = args.products[i];
        for (int side = 0; side < 2; ++side) {
            if (const Weights & matrix = side ? product.up : product.matrix; matrix.data) {
                const size_t rows = size_t(matrix.rows) * (product.pairs_per_row ? args.groups.experts : 1);
                plan.weights[i][side] = Boxes(matrix.data, rows / B::kApart, B::kApart * matrix.row_bytes, B::kRows,
                                              B::width(matrix.row_bytes), false);
            }
        }
        if (product.matrix.data && !product.pairs_per_row) {
            plan.inputs[i] = Boxes(product.in, args.tokens, staged_width(product.matrix.width) * sizeof(batched::Bf16),
                                   plan.tiling.dense_columns, kRowBytes, true);
        }
    }
    launch_kernel(queue, grid, weight_tiles<Math>, plan);
}

} // namespace flashrt::sm90
