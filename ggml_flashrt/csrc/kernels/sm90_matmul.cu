// NVFP4 matmul for many tokens on Hopper, dense and grouped.
//
// One warp copies raw weights and two gather activations, all running ahead into the next tile. The consumers decode
// weights into registers, as the MMA's first operand, while their MMAs on the weights before are in flight.
#ifndef V_PROMO
#define V_PROMO CU_TENSOR_MAP_L2_PROMOTION_L2_256B
#endif
#ifndef V_TILES
#define V_TILES 384
#endif
#ifndef V_RINGS
#define V_WSLOTS 3
#define V_WBYTES 160
#define V_ISLOTS 6
#endif
#ifndef V_WAIT
#define V_WAIT 1
#endif
#ifndef V_STEP
#define V_STEP 16
#endif
#ifndef V_FENCE
#define V_FENCE 0
#endif
#ifndef V_PREFETCH
#define V_PREFETCH 0
#endif
#include "core/launch.cuh"
#include "kernels/nvfp4.cuh"
#include "kernels/sm90_boxes.cuh"
#include "kernels/sm90_tiles.cuh"

namespace flashrt::batched {
namespace {

using namespace sm90;

// A box is one chunk of 32 rows that lie four apart, so a lane's four rows come in four boxes. A box starts on 16
// bytes, and is wider if its rows do not.
constexpr int kBoxRows = 32, kBoxes = kTileRows / kBoxRows;
constexpr int kChunkBytes = kChunkBlocks * kBlockBytes;
constexpr int kMostBoxBytes = kBoxRows * V_WBYTES;

constexpr int box_width(const Matrix & matrix) {
    return matrix.row_bytes() % 16 ? kChunkBytes + 16 : kChunkBytes;
}

// An input slot holds one block of K, or several for a narrow tile.
constexpr int kInputSlotBytes = kWideGroup * kRowBytes;
constexpr int kGatherThreads = 64;

constexpr int slot_blocks(int span) {
    return span <= 32 ? 4 : span <= 64 ? 2 : 1;
}

using InputRing = Ring<V_ISLOTS, kInputSlotBytes>;
using WeightRing = Ring<V_WSLOTS, kBoxes * kMostBoxBytes>;

struct Shared {
    char inputs[InputRing::kBytes], weights[WeightRing::kBytes];
    InputRing::Barriers input_barriers;
    WeightRing::Barriers weight_barriers;
    OwnerTables owners;
    Tile tiles[kMostTiles];
};

struct WideLaunch {
    Boxes weights[3][2]; // of each product's matrix and up, with four rows taken as one
    Boxes inputs[3];     // of a dense product
    Tiling tiling;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Which of four neighbouring rows a consumer's lanes hold as their row `r`.
__device__ __forceinline__ int row_of_four(bool glu, int consumer, int r) {
    return glu ? consumer + r % 2 * 2 : r;
}

// Lane b copies box b. Rows past the matrix's end are another expert's or zeros, and their sums are dropped.
__device__ __forceinline__ void copy_weights(const WideLaunch & args, const Tile & tile, WeightRing & ring) {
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

__device__ __forceinline__ void copy_inputs(const WideLaunch & args, const Tile & tile, InputRing & ring) {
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
                args.inputs[tile.product].copy(ring.slot() + i * (kInputSlotBytes / together), tile.first_column,
                                               (first + i) * kRowBytes, ring.full());
            }
        } else {
            ring.full().arrive();
        }
    }
}

// Eight lanes copy a column's block. Columns past the tile's last keep stale values, and their sums are dropped.
template <int kTogether>
__device__ __forceinline__ void gather_inputs(const Tiling & tiling, const Tile & tile, InputRing & ring) {
    constexpr int kStep = kGatherThreads / 8, kTurns = kWideGroup / kTogether / kStep;
    const Product & product = tiling.products[tile.product];
    const int column = threadIdx.x / 8, piece = threadIdx.x % 8, blocks = product.matrix.blocks();
    uint32_t pieces[kTurns]; // of 16 bytes, from the start of the staged rows
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
        pieces[i] = tiling.owner(tile, column + kStep * i);
    }
#pragma unroll
    for (uint32_t & at : pieces) {
        at = at / max(product.pairs_per_row, 1) * (staged_width(product.matrix.width) / 8) + piece;
    }
    // Staged rows end on a whole chunk, so a slot's blocks past the last can be read.
#pragma unroll 1
    for (int first = 0; first < blocks; first += kTogether, ring.advance()) {
        ring.await_empty();
        const uint4 * from = reinterpret_cast<const uint4 *>(product.in) + first * 8;
        char * to = ring.slot() + swizzled(column, piece);
#pragma unroll
        for (int i = 0; i < kTurns; ++i) {
            if (column + kStep * i < tile.columns) {
#pragma unroll
                for (int block = 0; block < kTogether; ++block) {
                    copy_async(to + block * (kInputSlotBytes / kTogether) + kStep * i * kRowBytes,
                               from + pieces[i] + block * 8);
                }
            }
        }
        ring.full().arrive_after_copies();
    }
}

// What a lane reads of one block of its four rows. Lane 4g + t takes words t and t + 4, in groups t / 2 and t / 2 + 2.
class RawBlock {
public:
    __device__ __forceinline__ RawBlock(const char * slot, const int (&starts)[4], int block) {
        const int t = threadIdx.x % 4;
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const uint32_t * words = reinterpret_cast<const uint32_t *>(slot + starts[r] + block * kBlockBytes);
            scales_[r] = words[0];
            words_[0][r] = words[1 + t];
            words_[1][r] = words[5 + t];
        }
    }

    __device__ __forceinline__ void decode(int half, uint4 (&rows)[4]) const {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const Bf16Scales pair(permute(scales_[r & 2], scales_[r | 1], threadIdx.x & 2 ? 0x7531 : 0x6420));
            rows[r] = decode_word(words_[half][r], pair[r % 2 * 2 + half]);
            pin(rows[r]);
        }
    }

private:
    uint32_t scales_[4], words_[2][4];
};

template <int kCount>
__device__ __forceinline__ void multiply(float (&upper)[kCount], float (&lower)[kCount], const int (&starts)[4],
                                         int blocks, InputRing & inputs, WeightRing & weights) {
    constexpr int kTogether = slot_blocks(2 * kCount);
    pin(upper);
    pin(lower);
#pragma unroll 1
    for (int left = blocks; left > 0; left -= kChunkBlocks) {
        weights.await_full();
        RawBlock raw(weights.slot(), starts, 0);
        uint64_t input;
#pragma unroll
        for (int step = 0; step < 2 * kChunkBlocks; ++step) {
            const int block = step / 2;
            const bool next_slot = step % (2 * kTogether) == 0;
            if (step % 2 == 0 && block > 0 && block >= left) {
                break;
            }
            uint4 rows[4];
            raw.decode(step % 2, rows);
            if (step % 2 && block + 1 < kChunkBlocks) {
                raw = RawBlock(weights.slot(), starts, block + 1);
            }
            if (next_slot) {
                input = describe(inputs.slot());
                inputs.await_full();
                if (V_FENCE) fence_shared();
            }
            const uint64_t at = input + (block % kTogether * (kInputSlotBytes / kTogether) + step % 2 * 64) / 16;
            fence_registers();
            mma_bf16(upper, {rows[0].x, rows[1].x, rows[0].y, rows[1].y}, at);
            mma_bf16(lower, {rows[2].x, rows[3].x, rows[2].y, rows[3].y}, at);
            mma_bf16(upper, {rows[0].z, rows[1].z, rows[0].w, rows[1].w}, at + 2);
            mma_bf16(lower, {rows[2].z, rows[3].z, rows[2].w, rows[3].w}, at + 2);
            commit_mmas();
            await_mmas<V_WAIT>();
            if (next_slot) {
                if (step > 0) {
                    inputs.release_previous();
                }
                inputs.advance();
            }
        }
        weights.advance();
        weights.release_previous();
        // ptxas would keep the operands of an MMA that outlasts the loop's turn in registers throughout the kernel.
        await_mmas<0>();
        inputs.release_previous();
    }
    pin(upper);
    pin(lower);
}

__device__ __forceinline__ void consume(const Tiling & tiling, const Tile & tile, InputRing & inputs,
                                        WeightRing & weights, OwnerTables & owners) {
    const Product & product = tiling.products[tile.product];
    const Matrix & matrix = product.matrix;
    const int span = uniform(tiling.span(tile)), blocks = uniform(matrix.blocks());
    const TileEpilogue epilogue(tiling, tile, {kDecodedGain, kDecodedGain}, owners);
    const int consumer = threadIdx.x / kGroupThreads - 1, box_row = threadIdx.x % kGroupThreads / 4;
    int starts[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
        starts[r] = (4 * consumer + r) * kMostBoxBytes + box_row * box_width(matrix) +
                    row_of_four(product.up.data, consumer, r) * matrix.row_bytes() % 16;
    }
    with_sums(span, [&](auto sums) {
        multiply(sums.pairs[0], sums.pairs[1], starts, blocks, inputs, weights);
        Bf16 * const staged = product.staged + staged_position(epilogue.row(), true);
        const uint32_t width = staged_width(matrix.rows);
        epilogue.store(sums, [&](uint32_t owner, float2 values) {
            *reinterpret_cast<nv_bfloat162 *>(staged + size_t(owner) * width) = __float22bfloat162_rn(values);
        });
    });
}

#endif

__global__ void __launch_bounds__(kTileThreads, 1)
    matmul_tiles([[maybe_unused]] const __grid_constant__ WideLaunch args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char memory[];
    Shared & shared = *reinterpret_cast<Shared *>(memory);
    const Tiling & tiling = args.tiling;
    shared.input_barriers.init(kGatherThreads);
    shared.weight_barriers.init(1);
    pdl_begin(tiling.follows_matmul || (tiling.constant && !tiling.groups.pairs));
    const int tiles = tiling.list(shared.tiles), warp = warp_index();

    InputRing inputs{shared.inputs, shared.input_barriers};
    WeightRing weights{shared.weights, shared.weight_barriers};
    if (warp >= 4) {
        claim_registers<224>();
        pdl_wait();
        for (int i = 0; i < tiles; ++i) {
            consume(tiling, shared.tiles[i], inputs, weights, shared.owners);
        }
    } else {
        give_up_registers<56>();
        if (warp < kGatherThreads / 32) {
            pdl_wait();
            for (int i = 0; i < tiles; ++i) {
                const Tile tile = shared.tiles[i];
                const int together = slot_blocks(tiling.span(tile));
#ifndef V_GATHER
                if (!tiling.products[tile.product].pairs_per_row) {
                    copy_inputs(args, tile, inputs);
                } else
#endif
                if (together == 4) {
                    gather_inputs<4>(tiling, tile, inputs);
                } else if (together == 2) {
                    gather_inputs<2>(tiling, tile, inputs);
                } else {
                    gather_inputs<1>(tiling, tile, inputs);
                }
            }
            commit_copies();
            await_copies<0>();
        } else if (warp == kGatherThreads / 32) {
            for (int i = 0; i < tiles; ++i) {
                if (V_PREFETCH && threadIdx.x % 32 < 16) {
                    const Tile tile = shared.tiles[i];
                    const Product & p = tiling.products[tile.product];
                    const int l = threadIdx.x % 32;
                    const bool glu = p.up.data;
                    if (p.pairs_per_row) prefetch((glu && l >= 8 ? p.up : p.matrix).row(tile.expert, tile.row_tile * output_rows(p) + (glu ? l % 8 : l) * 16), 16 * p.matrix.row_bytes());
                }
                copy_weights(args, shared.tiles[i], weights);
            }
        }
    }
#endif
}

} // namespace

void wide_matmul(const Queue & queue, const MatmulArgs & args) {
    WideLaunch plan{{}, {}, {args, queue.device.sm_count, 56, 24}};
    for (int i = 0; i < 3; ++i) {
        const Product & product = args.products[i];
        for (int side = 0; side < 2; ++side) {
            if (const Matrix & matrix = side ? product.up : product.matrix; matrix.data) {
                const size_t rows = size_t(matrix.rows) * (product.pairs_per_row ? args.groups.experts : 1);
                plan.weights[i][side] = {matrix.data, rows / 4, 4u * matrix.row_bytes(), kBoxRows,
                                         uint32_t(box_width(matrix)), false};
            }
        }
        if (product.matrix.data && !product.pairs_per_row) {
            plan.inputs[i] = {product.in, size_t(args.tokens), staged_width(product.matrix.width) * sizeof(Bf16),
                              uint32_t(plan.tiling.dense_columns), kRowBytes, true};
        }
    }
    launch(queue, matmul_tiles, plan.tiling.blocks, kTileThreads, sizeof(Shared), plan);
}

} // namespace flashrt::batched
