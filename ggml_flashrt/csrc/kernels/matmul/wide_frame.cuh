// The frame of the wide NVFP4 matmuls, dense and grouped. One warp copies raw weights and two fetch activations, all
// running ahead into the next tile. What the consumers do with them is left to a `Math`, which has:
//
//   kScaled    whether each 32 activations come with a scale
//   kGain      what its sums are too small by
//   multiply   (sums, feed): adds up a tile, and empties its slots
#pragma once

#include "core/launch.cuh"
#include "kernels/formats/nvfp4.h"
#include "kernels/matmul/wide_tiles.cuh"
#include "kernels/ptx/boxes.cuh"

namespace flashrt::sm90 {

using batched::kChunkBlocks;
using batched::staged_width;

// A box is one chunk of 32 rows that lie four apart, so a lane's four rows come in four boxes. A box starts on 16
// bytes, and is wider if its rows do not.
constexpr int kBoxRows = 32, kBoxes = kTileRows / kBoxRows;
constexpr int kChunkBytes = kChunkBlocks * kBlockBytes;
constexpr int kMostBoxBytes = kBoxRows * (kChunkBytes + 16);

constexpr int box_width(const Matrix & matrix) {
    return matrix.row_bytes() % 16 ? kChunkBytes + 16 : kChunkBytes;
}

// An input slot holds one block of K, or several for a narrow tile. Their scales, if any, follow them.
constexpr int kSlotValueBytes = kWideGroup * kRowBytes;
constexpr int kGatherThreads = 64;

constexpr int slot_blocks(int span) {
    return span <= 32 ? 4 : span <= 64 ? 2 : 1;
}

// The rings, and where a consumer's lane finds its rows in a slot of weights.
template <bool kScaled>
struct Feed {
    using Inputs = Ring<kScaled ? 5 : 6, kSlotValueBytes + kScaled * kWideGroup * sizeof(float2)>;
    using Weights = Ring<3, kBoxes * kMostBoxBytes>;

    struct Shared {
        char inputs[Inputs::kBytes], weights[Weights::kBytes];
        typename Inputs::Barriers input_barriers;
        typename Weights::Barriers weight_barriers;
        TileTables tables;
    };

    Inputs inputs;
    Weights weights;
    int blocks = 0, columns = 0; // of the tile
    int starts[4] = {};

    __device__ const uint32_t * block_words(int row, int block) const {
        return reinterpret_cast<const uint32_t *>(weights.slot() + starts[row] + block * kBlockBytes);
    }
};

struct Nvfp4Launch {
    Boxes weights[3][2]; // of each product's matrix and up, with four rows taken as one
    Boxes inputs[3];     // of a dense product
    Tiling tiling;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Lane b copies box b. Rows past the matrix's end are another expert's or zeros, and their sums are dropped.
template <typename Weights>
__device__ __forceinline__ void copy_weights(const Nvfp4Launch & args, const Tile & tile, Weights & ring) {
    const Product & product = args.tiling.products[tile.product];
    const Matrix & matrix = product.matrix;
    const bool glu = product.up.data;
    const int box = threadIdx.x % 32, consumer = box / 4;
    const int row = tile.expert * matrix.rows + tile.row_tile * output_rows(product) + (glu ? 0 : consumer * 128);
    const int start = row_of_four(glu, consumer, box % 4) * matrix.row_bytes() & ~15;
    const Boxes & boxes = args.weights[tile.product][glu && box % 4 >= 2];
#pragma unroll 1
    for (int byte = 0; byte < matrix.row_bytes(); byte += kChunkBytes, ring.advance()) {
        ring.await_empty();
        if (box == 0) {
            ring.full().arrive_expecting(kTileRows * box_width(matrix));
        }
        __syncwarp();
        if (box < kBoxes) {
            boxes.copy(ring.slot() + box * kMostBoxBytes, row / 4, start + byte, ring.full());
        }
    }
}

template <typename Inputs>
__device__ __forceinline__ void copy_inputs(const Nvfp4Launch & args, const Tile & tile, Inputs & ring) {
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

template <bool kScaled>
__device__ __forceinline__ void fetch_inputs(const Nvfp4Launch & args, const Tile & tile, Feed<kScaled> & feed) {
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
__device__ __forceinline__ void consume(const Tiling & tiling, const Tile & tile, Feed<Math::kScaled> & feed,
                                        TileTables & tables) {
    const Product & product = tiling.products[tile.product];
    const Matrix & matrix = product.matrix;
    const int consumer = threadIdx.x / kGroupThreads - 1, box_row = threadIdx.x % kGroupThreads / 4;
    feed.blocks = uniform(matrix.blocks());
    feed.columns = uniform(tile.columns);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
        feed.starts[r] = (4 * consumer + r) * kMostBoxBytes + box_row * box_width(matrix) +
                         row_of_four(product.up.data, consumer, r) * matrix.row_bytes() % 16;
    }
    const TileEpilogue epilogue(tiling, tile, {Math::kGain, Math::kGain}, tables);
    with_sums(uniform(tiling.span(tile)), [&](auto sums) {
        Math::multiply(sums, feed);
        batched::Bf16 * const staged = product.staged + batched::staged_position(epilogue.row(), true);
        const uint32_t width = staged_width(matrix.rows);
        epilogue.store(sums, [&](uint32_t owner, float2 values) {
            if constexpr (!Math::kScaled) {
                *reinterpret_cast<nv_bfloat162 *>(staged + size_t(owner) * width) = __float22bfloat162_rn(values);
            }
        });
    });
}

#endif

template <typename Math>
__global__ void __launch_bounds__(kTileThreads, 1)
    nvfp4_tiles([[maybe_unused]] const __grid_constant__ Nvfp4Launch args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char tile_memory[];
    auto & shared = *reinterpret_cast<typename Feed<Math::kScaled>::Shared *>(tile_memory);
    const Tiling & tiling = args.tiling;
    shared.input_barriers.init(kGatherThreads);
    shared.weight_barriers.init(1);
    pdl_begin(tiling.follows_matmul || (tiling.constant && !tiling.groups.pairs));
    const int tiles = tiling.list(shared.tables), warp = warp_index();

    Feed<Math::kScaled> feed{{shared.inputs, shared.input_barriers}, {shared.weights, shared.weight_barriers}};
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
                copy_weights(args, shared.tables.tiles[i], feed.weights);
            }
        }
    }
#endif
}

template <typename Math>
void launch_nvfp4_tiles(const Queue & queue, const batched::MatmulArgs & args) {
    // Decoding a tile's weights takes as long as the MMAs of about a hundred columns, and hardly overlaps them.
    Nvfp4Launch plan{{}, {}, {args, queue.device.sm_count, 100}};
    for (int i = 0; i < 3; ++i) {
        const Product & product = args.products[i];
        for (int side = 0; side < 2; ++side) {
            if (const Matrix & matrix = side ? product.up : product.matrix; matrix.data) {
                const size_t rows = size_t(matrix.rows) * (product.pairs_per_row ? args.groups.experts : 1);
                plan.weights[i][side] =
                    Boxes(matrix.data, rows / 4, 4 * matrix.row_bytes(), kBoxRows, box_width(matrix), false);
            }
        }
        if (product.matrix.data && !product.pairs_per_row) {
            plan.inputs[i] = Boxes(product.in, args.tokens, staged_width(product.matrix.width) * sizeof(batched::Bf16),
                                   plan.tiling.dense_columns, kRowBytes, true);
        }
    }
    launch(queue, nvfp4_tiles<Math>, plan.tiling.blocks, kTileThreads, sizeof(typename Feed<Math::kScaled>::Shared),
           plan);
}

} // namespace flashrt::sm90
