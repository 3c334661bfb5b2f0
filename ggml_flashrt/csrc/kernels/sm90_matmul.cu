// NVFP4 matmul for many tokens on Hopper, dense and grouped.
//
// One block stays on each SM and works through tiles of 256 weight rows by up to 128 tokens. A producer warpgroup
// copies raw weights and gathers activations, running ahead into the next tile. Two consumer warpgroups decode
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
constexpr int kChunkBytes = kChunkBlocks * kBlockBytes;
constexpr int kInputSlots = 7;                // each one block of K
constexpr int kWeightSlots = 3;               // each one chunk of K
constexpr int kMostTiles = 3 * kGroupThreads; // for one block

static_assert(kInputSlots <= (kWeightSlots - 1) * kChunkBlocks, "a free input slot must imply a free weight slot");

struct Tile {
    int16_t product, expert;
    int16_t columns, row_tile;
    int32_t first_column; // a token, or a place among the expert's pairs
};

struct Shared {
    char inputs[kInputSlots][kWideGroup * kRowBytes];
    char weights[kWeightSlots][kTileRows * kChunkBytes];
    Barrier full[kInputSlots], empty[kInputSlots];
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

// Lane 4g + t of consumer warp w holds four rows, which lie in the slot at 32w + 8 * part + g. They are chosen so
// that its results are neighbours: four rows of the output, or gate and up for two places of a staged row.
__device__ __forceinline__ int tile_row(bool glu, int warp, int g, int part) {
    const int place = 16 * warp + 2 * g + part % 2;
    return glu ? place / 64 * 64 + wide_column(place % 64) : 32 * warp + 4 * g + part;
}

// A place in the rings.
struct Cursor {
    int input = 0, weight = 0;
    uint32_t parity = 0;

    __device__ void next_input() {
        input = input + 1 == kInputSlots ? 0 : input + 1;
        parity ^= input == 0;
    }

    __device__ void next_weight() { weight = weight + 1 == kWeightSlots ? 0 : weight + 1; }
};

__device__ __forceinline__ void request_weights(const Product & product, const Tile & tile, int chunk, char * slot) {
    const Matrix & matrix = product.matrix;
    const bool glu = product.up.data;
    const int row_bytes = matrix.row_bytes(), first_row = tile.row_tile * output_rows(product);
    const size_t start = tile.expert * matrix.expert_bytes() + chunk * kChunkBytes;
    const auto source = [&](int warp, int g, int part) {
        const uint32_t row = min(first_row + tile_row(glu, warp, g, part), matrix.rows - 1);
        return (glu && part >= 2 ? product.up.data : matrix.data) + start + size_t(row) * uint32_t(row_bytes);
    };
    const int thread = threadIdx.x % kGroupThreads;
    if (row_bytes % 16 == 0) {
        // Eight lanes copy 128 bytes of a row. The last of them adds the ninth piece.
        const int g = thread / 8 % 8, piece = thread % 8 * 16;
#pragma unroll 1
        for (int warp = 0; warp < kTileRows / 32; ++warp) {
#pragma unroll
            for (int pair = 0; pair < 2; ++pair) {
                const int part = 2 * pair + thread / 64;
                const uint8_t * from = source(warp, g, part) + piece;
                char * to = slot + (32 * warp + 8 * part + g) * kChunkBytes + piece;
                copy_async(to, from);
                if (piece == 112) {
                    copy_async(to + 16, from + 16);
                }
            }
        }
    } else {
        const int words = min(kChunkBytes, row_bytes - chunk * kChunkBytes) / 4;
#pragma unroll 1
        for (int at = thread / 4; at < kTileRows; at += kGroupThreads / 4) {
            const uint8_t * from = source(at / 32, at % 8, at / 8 % 4);
            for (int word = thread % 4; word < words; word += 4) {
                copy_word_async(slot + at * kChunkBytes + 4 * word, from + 4 * word);
            }
        }
    }
}

__device__ __forceinline__ void produce(const WideLaunch & args, const Tile & tile, Shared & shared, Cursor & cursor) {
    const Product & product = args.products[tile.product];
    const int first = threadIdx.x % kGroupThreads / 8, piece = threadIdx.x % 8;
    const uint32_t row_bytes = staged_width(product.matrix.width) * sizeof(Bf16);
    const int blocks = product.matrix.blocks();
    uint32_t rows[kWideGroup / 16];
#pragma unroll
    for (int i = 0; i < kWideGroup / 16; ++i) {
        rows[i] = column_of(args, tile, first + 16 * i);
    }
#pragma unroll
    for (uint32_t & row : rows) {
        row /= max(product.pairs_per_row, 1);
    }
#pragma unroll 1
    for (int block = 0; block < int(round_up(blocks, kChunkBlocks)); ++block) {
        shared.empty[cursor.input].wait(cursor.parity ^ 1);
        if (block % kChunkBlocks == 0) {
            request_weights(product, tile, block / kChunkBlocks, shared.weights[cursor.weight]);
            cursor.next_weight();
        }
        const char * from = reinterpret_cast<const char *>(product.in) + block * kRowBytes + 16 * piece;
#pragma unroll
        for (int i = 0; i < kWideGroup / 16; ++i) {
            if (first + 16 * i < tile.columns && block < blocks) {
                copy_async(shared.inputs[cursor.input] + swizzled(first, piece) + 16 * i * kRowBytes,
                           from + size_t(rows[i]) * row_bytes);
            }
        }
        shared.full[cursor.input].arrive_after_copies();
        cursor.next_input();
    }
}

// A lane's four rows in eight columns. A negative column is not stored.
struct Results {
    int columns[8];
    float4 values[8];
};

__device__ __forceinline__ void store_hidden(const Product & product, const Results & results, int row, int place) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        const float4 & v = results.values[j];
        const float2 hidden{swiglu(v.x, v.z), swiglu(v.y, v.w)};
        const size_t column = uint32_t(results.columns[j]);
        if (results.columns[j] >= 0) {
            *reinterpret_cast<nv_bfloat162 *>(product.staged + column * uint32_t(staged_width(product.matrix.rows)) +
                                              place) = __float22bfloat162_rn(hidden);
            if (product.merge.out) {
                float * out = product.merge.out + column * uint32_t(product.matrix.rows) + row;
                out[0] = hidden.x;
                out[2] = hidden.y;
            }
        }
    }
}

// Residuals load first, and together, since the output may be their memory.
__device__ __forceinline__ void store_merged(const Product & product, const Results & results, int row) {
    const Merge & merge = product.merge;
    const auto at = [&](int j) { return size_t(uint32_t(results.columns[j])) * uint32_t(product.matrix.rows) + row; };
    if (!merge.residual) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            if (results.columns[j] >= 0) {
                *reinterpret_cast<float4 *>(merge.out + at(j)) = results.values[j];
            }
        }
        return;
    }
    float4 residuals[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        residuals[j] = results.columns[j] >= 0 ? *reinterpret_cast<const float4 *>(merge.residual + at(j)) : float4{};
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        if (results.columns[j] >= 0) {
            *reinterpret_cast<float4 *>(merge.out + at(j)) = apply(merge, results.values[j], residuals[j]);
        }
    }
}

using Sums = float[2][kWideGroup / 2];

template <int kColumns>
__device__ __forceinline__ void multiply(Sums & sums, int blocks, Shared & shared, Cursor & cursor) {
    const int warp = warp_index() - 4, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const auto used = [&](int m) -> float(&)[kColumns / 2] {
        return reinterpret_cast<float(&)[kColumns / 2]>(sums[m]);
    };
    pin(used(0));
    pin(used(1));

#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
        shared.full[cursor.input].wait(cursor.parity);
        fence_shared();
        const uint32_t * words = reinterpret_cast<const uint32_t *>(
            shared.weights[cursor.weight] + (32 * warp + g) * kChunkBytes + block % kChunkBlocks * kBlockBytes);
        constexpr int kPartWords = 8 * kChunkBytes / 4;
        const uint64_t input = describe(shared.inputs[cursor.input]);
        // The lane takes words t and t + 4, which lie in groups t / 2 and t / 2 + 2.
        nv_bfloat162 scales[4];
        uint32_t codes[2][4];
#pragma unroll
        for (int part = 0; part < 4; ++part) {
            scales[part] = Bf16Scales(words[part * kPartWords] >> t / 2 * 8).even;
            codes[0][part] = words[part * kPartWords + 1 + t];
            codes[1][part] = words[part * kPartWords + 5 + t];
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint4 decoded[4];
#pragma unroll
            for (int part = 0; part < 4; ++part) {
                decoded[part] = decode_word(codes[half][part],
                                            half ? __high2bfloat162(scales[part]) : __low2bfloat162(scales[part]));
                pin(decoded[part]);
            }
            fence_registers();
#pragma unroll
            for (int m = 0; m < 2; ++m) {
                const uint4 &upper = decoded[2 * m], &lower = decoded[2 * m + 1];
                mma_bf16(used(m), {upper.x, lower.x, upper.y, lower.y}, input + 4 * half);
                mma_bf16(used(m), {upper.z, lower.z, upper.w, lower.w}, input + 4 * half + 2);
            }
            commit_mmas();
        }
        // The other warpgroup keeps the tensor cores busy while this one decodes its next block.
        await_mmas<0>();
        pin(used(0));
        pin(used(1));
        if (lane == 0) {
            shared.empty[cursor.input].arrive();
        }
        cursor.next_input();
        if (block % kChunkBlocks == kChunkBlocks - 1 || block == blocks - 1) {
            cursor.next_weight();
        }
    }
    // A short last chunk still turns the input ring by four, which is what keeps its weights from being overwritten.
#pragma unroll 1
    for (int block = blocks; block % kChunkBlocks; ++block) {
        shared.full[cursor.input].wait(cursor.parity);
        __syncwarp();
        if (lane == 0) {
            shared.empty[cursor.input].arrive();
        }
        cursor.next_input();
    }
}

__device__ __forceinline__ void consume(const WideLaunch & args, const Tile & tile, Shared & shared, Cursor & cursor) {
    const Product & product = args.products[tile.product];
    const int warp = warp_index() - 4, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const bool glu = product.up.data;
    const int row = tile.row_tile * output_rows(product) + tile_row(glu, warp, g, 0);
    const float scale = kDecodedGain * (product.matrix.scale ? product.matrix.scale[tile.expert] : 1.0f);
    const float last_scale = !glu ? scale : kDecodedGain * (product.up.scale ? product.up.scale[tile.expert] : 1.0f);
    int columns[kWideGroup / 32];
#pragma unroll
    for (int i = 0; i < kWideGroup / 32; ++i) {
        columns[i] = column_of(args, tile, 32 * i + lane);
    }

    Sums sums = {};
    const int width = __shfl_sync(kAllLanes, tile.columns, 0), blocks = product.matrix.blocks();
    if (width <= 32) {
        multiply<32>(sums, blocks, shared, cursor);
    } else if (width <= 64) {
        multiply<64>(sums, blocks, shared, cursor);
    } else if (width <= 96) {
        multiply<96>(sums, blocks, shared, cursor);
    } else {
        multiply<128>(sums, blocks, shared, cursor);
    }

    const int rows = product.matrix.rows;
    const auto bias_of = [&](const Matrix & matrix, int offset) {
        return matrix.bias && row < rows ? matrix.bias[tile.expert * rows + row + offset] : 0.0f;
    };
    const float4 bias = glu ? float4{bias_of(product.matrix, 0), bias_of(product.matrix, 2), bias_of(product.up, 0),
                                     bias_of(product.up, 2)}
                            : float4{bias_of(product.matrix, 0), bias_of(product.matrix, 1), bias_of(product.matrix, 2),
                                     bias_of(product.matrix, 3)};
#pragma unroll
    for (int i = 0; i < kWideGroup / 32; ++i) {
        if (32 * i >= width) {
            break;
        }
        Results results;
#pragma unroll
        for (int j = 0; j < 8; ++j) {
            const int column = 8 * (j / 2) + 2 * t + j % 2, at = 16 * i + 4 * (j / 2) + j % 2;
            const int owner = __shfl_sync(kAllLanes, columns[i], column);
            results.columns[j] = 32 * i + column < tile.columns && row < rows ? owner : -1;
            results.values[j] = {fmaf(sums[0][at], scale, bias.x), fmaf(sums[0][at + 2], scale, bias.y),
                                 fmaf(sums[1][at], last_scale, bias.z), fmaf(sums[1][at + 2], last_scale, bias.w)};
        }
        if (glu) {
            store_hidden(product, results, row, tile.row_tile * output_rows(product) + 16 * warp + 2 * g);
        } else {
            store_merged(product, results, row);
        }
    }
}

#endif

__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    matmul_tiles([[maybe_unused]] const __grid_constant__ WideLaunch args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(16) char memory[];
    Shared & shared = *reinterpret_cast<Shared *>(align_tile(memory));
    if (threadIdx.x < kInputSlots) {
        shared.full[threadIdx.x].init(kGroupThreads);
        shared.empty[threadIdx.x].init(2 * kGroupThreads / 32);
    }
    pdl_begin(false);
    shared.tiles[threadIdx.x] = find_tile(args, threadIdx.x * gridDim.x + blockIdx.x);
    const int tiles = __syncthreads_count(shared.tiles[threadIdx.x].columns);

    Cursor cursor;
    if (warp_index() < 4) {
        give_up_registers<72>();
        for (int i = 0; i < tiles; ++i) {
            produce(args, Tile(shared.tiles[i]), shared, cursor);
        }
        commit_copies();
        await_copies<0>();
    } else {
        claim_registers<216>();
        for (int i = 0; i < tiles; ++i) {
            consume(args, Tile(shared.tiles[i]), shared, cursor);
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

// Narrow tiles fill more SMs, but decode each weight more often. Decoding costs about as much as 24 more columns.
int choose_dense_columns(const MatmulArgs & args, int sm_count) {
    const auto cost = [&](int columns) { return ceil_div(count_tiles(args, columns), sm_count) * (columns + 24); };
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
    launch(queue, matmul_tiles, blocks, 3 * kGroupThreads, sizeof(Shared) + 1024, plan);
}

} // namespace flashrt::batched
