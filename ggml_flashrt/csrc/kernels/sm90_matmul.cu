// NVFP4 matmul for many tokens on Hopper, dense and grouped.
//
// One block stays on each SM and works through tiles of 256 weight rows by up to 128 tokens. A producer warpgroup
// copies raw weights and gathers activations, running ahead into the next tile. Four consumer warpgroups decode
// weights into registers, as the MMA's first operand, so decoded weights never touch shared memory.
#include <algorithm>

#include "core/launch.cuh"
#include "kernels/batched.h"
#include "kernels/nvfp4.cuh"
#include "kernels/sm90.cuh"
#include "kernels/stock_math.cuh"

namespace flashrt::batched {
namespace {

using namespace sm90;

constexpr int kTileRows = 256;
constexpr int kColumnStep = 32;
constexpr int kThreads = 5 * kGroupThreads;
constexpr int kChunkBytes = kChunkBlocks * kBlockBytes;
constexpr int kInputSlots = 7;  // each one block of K
constexpr int kWeightSlots = 3; // each one chunk of K
constexpr int kMostTiles = 384; // for one block

struct Tile {
    int16_t product, expert;
    int16_t columns, row_tile;
    int32_t first_column; // a token, or a place among the expert's pairs
};

struct Shared {
    char inputs[kInputSlots][kWideGroup * kRowBytes];
    char weights[kWeightSlots][kTileRows * kChunkBytes];
    Barrier full[kInputSlots], empty[kInputSlots]; // a chunk's weights land with its first block's input
    Barrier weights_empty[kWeightSlots];
    Tile tiles[kMostTiles];
};

struct WideLaunch : MatmulArgs {
    int dense_columns; // tokens in a tile of a dense product
};

constexpr int output_rows(const Product & product) {
    return product.up.data ? kTileRows / 2 : kTileRows;
}

constexpr int row_tiles(const Product & product) {
    return ceil_div(product.matrix.rows, output_rows(product));
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Tile `index` of the launch; one with no columns if there are fewer.
__device__ __forceinline__ Tile find_tile(const WideLaunch & args, int index) {
    for (int16_t which = 0; which < 3; ++which) {
        const Product & product = args.products[which];
        const int rows = row_tiles(product);
        const int columns = product.pairs_per_row && rows ? args.groups.counts[args.groups.experts]
                                                          : ceil_div(args.tokens, args.dense_columns);
        if (index >= rows * columns) {
            index -= rows * columns;
        } else if (product.pairs_per_row) {
            const Groups::Head head = args.groups.heads[index / rows];
            return {which, int16_t(head.expert), int16_t(min(args.groups.counts[head.expert] - head.first, kWideGroup)),
                    int16_t(index % rows), head.first};
        } else {
            const int first = index % columns * args.dense_columns;
            return {which, 0, int16_t(min(args.tokens - first, args.dense_columns)), int16_t(index / columns), first};
        }
    }
    return {};
}

// The token or pair in a tile's column.
__device__ __forceinline__ int column_of(const WideLaunch & args, const Tile & tile, int column) {
    const int place = tile.first_column + min(column, tile.columns - 1);
    return args.products[tile.product].pairs_per_row
               ? args.groups.members[size_t(tile.expert) * args.groups.pairs + place]
               : place;
}

// Lane 4g + t of consumer warp w holds the slot's rows 16w + g and 16w + g + 8. They are two neighbours in the output,
// or gate and up for place 8w + g of a staged row. This is where a tile's row goes; for a GLU, up's follow gate's.
constexpr int slot_row(bool glu, int row) {
    const int place = staged_position(row % 128, true);
    return glu ? place / 8 * 16 + row / 128 * 8 + place % 8 : row / 16 * 16 + row % 2 * 8 + row / 2 % 8;
}

// A place in a ring, and the parity of its barriers' phase.
template <int kSlots>
struct Place {
    int slot = 0;
    uint32_t parity = 0;

    __device__ void advance() {
        slot = slot + 1 == kSlots ? 0 : slot + 1;
        parity ^= slot == 0;
    }
};

struct Cursor {
    Place<kInputSlots> input;
    Place<kWeightSlots> weight;
};

// Copies a tile's weights, chunk by chunk. Rows past the end keep stale bytes, which decode to finite values.
template <bool kGlu>
class WeightCopier {
public:
    __device__ WeightCopier(const Product & product, const Tile & tile) : row_bytes_(product.matrix.row_bytes()) {
        const int first_row = tile.row_tile * kSideRows;
        rows_ = product.matrix.rows - first_row;
        first_ = product.matrix.row(tile.expert, first_row);
        second_ = kGlu ? product.up.row(tile.expert, first_row) : first_ + 128 * row_bytes_;
    }

    __device__ __forceinline__ void request(int chunk, char * slot) const {
        const int thread = threadIdx.x, row = thread / 8;
        const uint32_t start = chunk * kChunkBytes;
        if (row_bytes_ % 16) {
#pragma unroll 1
            for (int at = thread / 4; at < kTileRows; at += kGroupThreads / 4) {
                const uint8_t * from = (at < 128 ? first_ : second_) + at % 128 * row_bytes_ + start;
#pragma unroll 1
                for (uint32_t byte = thread % 4 * 4;
                     at % kSideRows < rows_ && byte < min(kChunkBytes, row_bytes_ - start); byte += 16) {
                    copy_word_async(slot + slot_row(kGlu, at) * kChunkBytes + byte, from + byte);
                }
            }
            return;
        }
        // Eight lanes copy 128 bytes of a row. slot_row only permutes bits, so each step adds a constant.
        char * to = slot + slot_row(kGlu, row) * kChunkBytes + thread % 8 * 16;
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const uint8_t * base = (side ? second_ : first_) + start;
            const uint8_t * from = base + (row * row_bytes_ + thread % 8 * 16);
#pragma unroll
            for (int step = 128 * side; step < 128 * side + 128; step += 16, from += 16 * row_bytes_) {
                if (row + step % kSideRows < rows_) {
                    copy_async(to + slot_row(kGlu, step) * kChunkBytes, from);
                }
            }
            if (thread + 128 * side % kSideRows < rows_) {
                copy_async(slot + (slot_row(kGlu, thread) + slot_row(kGlu, 128 * side)) * kChunkBytes + 128,
                           base + (thread * row_bytes_ + 128));
            }
        }
    }

private:
    static constexpr int kSideRows = kGlu ? kTileRows / 2 : kTileRows;

    uint32_t row_bytes_;
    int rows_;
    const uint8_t *first_, *second_; // the tile's two halves
};

template <bool kGlu>
__device__ __forceinline__ void produce(const WideLaunch & args, const Tile & tile, Shared & shared, Cursor & cursor) {
    const Product & product = args.products[tile.product];
    const int first = threadIdx.x / 8, piece = threadIdx.x % 8, blocks = product.matrix.blocks();
    const WeightCopier<kGlu> weights(product, tile);
    uint32_t pieces[kWideGroup / 16]; // of 16 bytes, from the start of the staged rows
#pragma unroll
    for (int i = 0; i < kWideGroup / 16; ++i) {
        pieces[i] = column_of(args, tile, first + 16 * i);
    }
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {

        if (block % kChunkBlocks == 0) {
            shared.weights_empty[cursor.weight.slot].wait_idly(cursor.weight.parity ^ 1);
            weights.request(block / kChunkBlocks, shared.weights[cursor.weight.slot]);
            cursor.weight.advance();
        }
        if (block == 0) {
#pragma unroll
            for (uint32_t & at : pieces) {
                at = at / max(product.pairs_per_row, 1) * (staged_width(product.matrix.width) / 8) + piece;
            }
        }
        shared.empty[cursor.input.slot].wait_idly(cursor.input.parity ^ 1);
        const uint4 * from = reinterpret_cast<const uint4 *>(product.in) + block * 8;
        char * to = shared.inputs[cursor.input.slot] + swizzled(first, piece);
        const int columns = tile.columns - first;
#pragma unroll
        for (int i = 0; i < kWideGroup / 16; ++i) {
            if (16 * i < columns) {
                copy_async(to + 16 * i * kRowBytes, from + pieces[i]);
            }
        }
        shared.full[cursor.input.slot].arrive_after_copies();
        cursor.input.advance();
    }
}

using Sums = float[kWideGroup / 2];

template <int kColumns>
__device__ __forceinline__ void multiply(Sums & all_sums, int blocks, Shared & shared, Cursor & cursor) {
    const int lane = threadIdx.x % 32, t = lane % 4;
    const int offset = (threadIdx.x / 32 - 4) * 16 * kChunkBytes + lane / 4 * kChunkBytes;
    auto & sums = reinterpret_cast<float(&)[kColumns / 2]>(all_sums);
    pin(sums);

#pragma unroll 1
    for (int first = 0; first < blocks; first += kChunkBlocks, cursor.weight.advance()) {
        const uint32_t * words = reinterpret_cast<const uint32_t *>(shared.weights[cursor.weight.slot] + offset);
#pragma unroll 1
        for (int block = first; block < min(blocks, first + kChunkBlocks);
             ++block, words += kBlockBytes / 4, cursor.input.advance()) {
            shared.full[cursor.input.slot].wait(cursor.input.parity);
            // The lane takes words t and t + 4, which lie in groups t / 2 and t / 2 + 2.
            const uint32_t * lower_words = words + 8 * kChunkBytes / 4;
            const nv_bfloat162 upper_scales = Bf16Scales(words[0] >> t / 2 * 8).even;
            const nv_bfloat162 lower_scales = Bf16Scales(lower_words[0] >> t / 2 * 8).even;
            const uint64_t input = describe(shared.inputs[cursor.input.slot]);
            fence_shared();
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const auto pick = half ? __high2bfloat162 : __low2bfloat162;
                uint4 upper = decode_word(words[1 + 4 * half + t], pick(upper_scales));
                uint4 lower = decode_word(lower_words[1 + 4 * half + t], pick(lower_scales));
                pin(upper);
                pin(lower);
                fence_registers();
                mma_bf16(sums, {upper.x, lower.x, upper.y, lower.y}, input + 4 * half);
                mma_bf16(sums, {upper.z, lower.z, upper.w, lower.w}, input + 4 * half + 2);
                commit_mmas();
                // The other warpgroups keep the tensor cores busy while this one decodes.
                await_mmas<0>();
                pin(sums);
            }
            if (lane == 0) {
                shared.empty[cursor.input.slot].arrive();
            }
        }
        shared.weights_empty[cursor.weight.slot].arrive();
    }
}

// A lane's two rows in four columns. A negative column is not stored.
struct Results {
    int columns[4];
    float2 values[4];
};

__device__ __forceinline__ void store_hidden(const Product & product, const Results & results, int row, int place) {
    nv_bfloat16 * const staged = reinterpret_cast<nv_bfloat16 *>(product.staged) + place;
    const uint32_t rows = product.matrix.rows, width = staged_width(rows);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        if (results.columns[j] >= 0) {
            const size_t column = uint32_t(results.columns[j]);
            const float hidden = swiglu(results.values[j].x, results.values[j].y);
            staged[column * width] = __float2bfloat16(hidden);
            if (product.merge.out) {
                product.merge.out[column * rows + row] = hidden;
            }
        }
    }
}

// Residuals load first, and together, since the output may be their memory.
__device__ __forceinline__ void store_merged(const Product & product, Results & results, int row) {
    const Merge & merge = product.merge;
    const auto at = [&](int j) { return size_t(uint32_t(results.columns[j])) * uint32_t(product.matrix.rows); };
    if (merge.residual) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float2 residual =
                results.columns[j] >= 0 ? *reinterpret_cast<const float2 *>(merge.residual + row + at(j)) : float2{};
            results.values[j] = {apply(merge, results.values[j].x, residual.x),
                                 apply(merge, results.values[j].y, residual.y)};
        }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        if (results.columns[j] >= 0) {
            *reinterpret_cast<float2 *>(merge.out + row + at(j)) = results.values[j];
        }
    }
}

__device__ __forceinline__ void consume(const WideLaunch & args, const Tile & tile, Shared & shared, Cursor & cursor) {
    const Product & product = args.products[tile.product];
    const int width = __shfl_sync(kAllLanes, tile.columns, 0),
              blocks = __shfl_sync(kAllLanes, product.matrix.blocks(), 0);
    // The epilogue's loads cannot start here, for want of registers, but they can be made short.
    if (product.matrix.scale && threadIdx.x == kGroupThreads) {
        prefetch(product.matrix.scale + tile.expert);
        prefetch((product.up.scale ? product.up : product.matrix).scale + tile.expert);
    }

    Sums sums = {};
    if (width <= 32) {
        multiply<32>(sums, blocks, shared, cursor);
    } else if (width <= 64) {
        multiply<64>(sums, blocks, shared, cursor);
    } else if (width <= 96) {
        multiply<96>(sums, blocks, shared, cursor);
    } else {
        multiply<128>(sums, blocks, shared, cursor);
    }

    const int lane = threadIdx.x % 32, place = (threadIdx.x - kGroupThreads) / 4;
    const bool glu = product.up.data;
    const Matrix & second = glu ? product.up : product.matrix;
    const int first_row = tile.row_tile * output_rows(product), rows = product.matrix.rows;
    const int row = first_row + (glu ? place / 64 * 64 + wide_column(place % 64) : 2 * place);
    int columns[kWideGroup / 32];
#pragma unroll
    for (int i = 0; i < kWideGroup / 32; ++i) {
        columns[i] = column_of(args, tile, 32 * i + lane);
    }
    const auto scale_of = [&](const Matrix & matrix) {
        return kDecodedGain * (matrix.scale ? matrix.scale[tile.expert] : 1.0f);
    };
    const auto bias_of = [&](const Matrix & matrix, int at) {
        return matrix.bias && row < rows ? matrix.bias[tile.expert * rows + at] : 0.0f;
    };
    const float2 scale{scale_of(product.matrix), scale_of(second)},
        bias{bias_of(product.matrix, row), bias_of(second, row + !glu)};
#pragma unroll
    for (int i = 0; i < kWideGroup / 16; ++i) {
        if (16 * i >= width) {
            break;
        }
        Results results;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const int column = 16 * i + 8 * (j / 2) + 2 * (lane % 4) + j % 2, at = 8 * i + 4 * (j / 2) + j % 2;
            const int owner = __shfl_sync(kAllLanes, columns[i / 2], column % 32);
            results.columns[j] = column < width && row < rows ? owner : -1;
            results.values[j] = {fmaf(sums[at], scale.x, bias.x), fmaf(sums[at + 2], scale.y, bias.y)};
        }
        if (glu) {
            store_hidden(product, results, row, first_row + place);
        } else {
            store_merged(product, results, row);
        }
    }
}

#endif

__global__ void __launch_bounds__(kThreads, 1) matmul_tiles([[maybe_unused]] const __grid_constant__ WideLaunch args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(16) char memory[];
    Shared & shared = *reinterpret_cast<Shared *>(align_tile(memory));
    if (threadIdx.x < kInputSlots) {
        shared.full[threadIdx.x].init(kGroupThreads);
        shared.empty[threadIdx.x].init(4 * kGroupThreads / 32);
    }
    if (threadIdx.x < kWeightSlots) {
        shared.weights_empty[threadIdx.x].init(4 * kGroupThreads);
    }
    pdl_wait();
    if (threadIdx.x < kMostTiles) {
        shared.tiles[threadIdx.x] = find_tile(args, threadIdx.x * gridDim.x + blockIdx.x);
    }
    const int tiles = __syncthreads_count(threadIdx.x < kMostTiles && shared.tiles[threadIdx.x].columns);

    Cursor cursor;
    if (warp_index() < 4) {
        give_up_registers<56>();
        for (int i = 0; i < tiles; ++i) {
            const Tile tile = shared.tiles[i];
            if (args.products[tile.product].up.data) {
                produce<true>(args, tile, shared, cursor);
            } else {
                produce<false>(args, tile, shared, cursor);
            }
        }
        commit_copies();
        await_copies<0>();
    } else {
        claim_registers<104>();
        for (int i = 0; i < tiles; ++i) {
            consume(args, shared.tiles[i], shared, cursor);
        }
    }
#endif
}

int count_tiles(const MatmulArgs & args, int dense_columns) {
    int tiles = 0;
    for (const Product & product : args.products) {
        tiles +=
            row_tiles(product) * (product.pairs_per_row ? args.groups.most() : ceil_div(args.tokens, dense_columns));
    }
    return tiles;
}

// Narrow tiles fill more SMs, but decode each weight more often. Decoding costs about as much as 150 more columns.
int choose_dense_columns(const MatmulArgs & args, int sm_count) {
    const auto cost = [&](int columns) { return ceil_div(count_tiles(args, columns), sm_count) * (columns + 150); };
    int best = kWideGroup;
    for (int columns = best; !args.groups.pairs && columns > 0; columns -= kColumnStep) {
        best = cost(columns) < cost(best) ? columns : best;
    }
    return best;
}

} // namespace

void wide_matmul(const Queue & queue, const MatmulArgs & args) {
    const WideLaunch plan{args, choose_dense_columns(args, queue.device.sm_count)};
    const int tiles = count_tiles(args, plan.dense_columns);
    const int blocks = std::max(std::min(tiles, queue.device.sm_count), ceil_div(tiles, kMostTiles));
    launch(queue, matmul_tiles, blocks, kThreads, sizeof(Shared) + 1024, plan);
}

} // namespace flashrt::batched
