// NVFP4 matmul for few tokens, dense and grouped. Weights are the wide operand of the MMA, tokens the narrow one.
//
// This is a streaming problem. A block asks for all of its weights at once, and several blocks share an SM, so that
// most of shared memory is always in flight. A block's warps split K into chunks; each reads its own activations
// straight from L2. In a chunk, lane 4g + t takes block t of a run of neighbouring rows, which is one bulk copy.
#include <algorithm>

#include "core/launch.cuh"

#include "kernels/matmul/narrow_epilogue.cuh"
#include "kernels/ptx/transfer.cuh"

namespace flashrt::batched {
namespace {

constexpr int kWarps = 8;
constexpr int kChunkBytes = kChunkBlocks * kBlockBytes;
constexpr int kSlabBytes = kWarps * kChunkBytes; // of a row; long rows come in slabs, two at a time
constexpr int kHeaderBytes = 256;

// How a product is cut into blocks, and how a block's rows lie in shared memory.
struct Tiling {
    int first_block = 0;
    int k_shift = 0; // 1 << k_shift warps share rows; it follows from the width alone
    int row_tiles = 0, column_tiles = 0;
    int slabs = 1, row_stride = 0, run_stride = 0;
};

struct MatmulLaunch : MatmulArgs {
    Tiling tilings[3];
};

struct Header {
    Transfer transfers[2];
    int32_t columns[32];
};

// A warp multiplies kRowTiles x 16 weight rows by kColumnTiles x 8 tokens. For a GLU, the second half of them is up's.
template <int kRowTiles, int kColumnTiles>
struct Shape {
    static constexpr int kRun = 2 * kRowTiles, kRows = 8 * kRun, kColumns = 8 * kColumnTiles;
    static constexpr int kSumStride = kRows + 4, kWarpSums = kSumStride * kColumns;
    static constexpr int kAhead = kColumnTiles == 1 || kRowTiles == 1 ? 4 : 2; // words of activations in flight
    static constexpr int kBlocksPerSm = (kColumnTiles == 1 ? 4 : kColumnTiles == 2 ? 3 : 2) - kRowTiles / 4;

    static constexpr int output_rows(const Product & product) { return product.up.data ? kRows / 2 : kRows; }
};

// Warp w copies run w of each set of warps that share rows.
template <typename S>
__device__ __forceinline__ void request_slab(const Product & product, const Tiling & tiling, int expert, int first_row,
                                             int slab, int warp, char * stage, Transfer & transfer) {
    const bool up = product.up.data && warp >= kWarps / 2;
    const Matrix & matrix = up ? product.up : product.matrix;
    const int row = first_row + (up ? warp - kWarps / 2 : warp) * S::kRun, row_bytes = matrix.row_bytes();
    const uint8_t * from = matrix.row(expert, row);
    char * to = stage + warp * tiling.run_stride;
    if (tiling.slabs == 1) {
        const int set_rows = S::output_rows(product), set_stride = 8 * tiling.run_stride;
        const int rows = min(matrix.rows - row, set_rows * kWarps >> tiling.k_shift);
#pragma unroll 1
        for (int left = rows; left > 0; left -= set_rows, from += set_rows * row_bytes, to += set_stride) {
            transfer.copy(to, from, min(S::kRun, left) * row_bytes);
        }
    } else {
        const int rows = min(S::kRun, matrix.rows - row), bytes = min(kSlabBytes, row_bytes - slab * kSlabBytes);
#pragma unroll 1
        for (int i = 0; i < rows; ++i) {
            transfer.copy(to + i * kSlabBytes, from + (i * row_bytes + slab * kSlabBytes), bytes);
        }
    }
    transfer.commit();
}

template <int kRowTiles, int kColumnTiles>
__global__ void __launch_bounds__(32 * kWarps, Shape<kRowTiles, kColumnTiles>::kBlocksPerSm)
    matmul_tile(const __grid_constant__ MatmulLaunch args) {
    using S = Shape<kRowTiles, kColumnTiles>;
    extern __shared__ __align__(16) char shared[];
    Header & header = *reinterpret_cast<Header *>(shared);
    char * const weights = shared + kHeaderBytes;

    const int which =
        (int(blockIdx.x) >= args.tilings[1].first_block) + (int(blockIdx.x) >= args.tilings[2].first_block);
    const Product & product = args.products[which];
    const Tiling & tiling = args.tilings[which];
    const bool routed = product.pairs_per_row != 0;
    // Blocks that read the same weights are neighbours.
    const uint32_t block = blockIdx.x - tiling.first_block, inner = routed ? tiling.row_tiles : tiling.column_tiles;
    const int row_tile = routed ? block % inner : block / inner, column_tile = routed ? block / inner : block % inner;
    pdl_begin(args.follows_matmul || (args.constant && !routed));

    Groups::Head head{0, column_tile * S::kColumns};
    bool unused = false;
    if (routed) {
        // These and the next loads pass L1, which is only refreshed by the wait.
        const int groups = __ldcg(args.groups.counts + args.groups.experts);
        head = bit_cast<Groups::Head>(__ldcg(reinterpret_cast<const int2 *>(args.groups.heads) + column_tile));
        unused = args.groups.head_for_each() ? head.first % S::kColumns : column_tile >= groups;
    }
    if (threadIdx.x < 2) {
        header.transfers[threadIdx.x].init(kWarps);
    }
    __syncthreads();
    if (__shfl_sync(kAllLanes, unused, 0)) {
        return;
    }

    const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int expert = __shfl_sync(kAllLanes, head.expert, 0);
    const int k_shift = tiling.k_shift, k_warps = 1 << k_shift, blocks = product.matrix.blocks();
    const int warp_rows = S::output_rows(product), block_rows = warp_rows * kWarps >> k_shift;
    const auto stage = [&](int slab) { return weights + slab % 2 * 8 * tiling.run_stride; };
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
    for (int slab = 0; slab < min(tiling.slabs, 2); ++slab) {
        request(slab);
    }
    const Epilogue epilogue(product, expert);
    pdl_wait();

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

    float sums[kRowTiles][kColumnTiles][4] = {};
    const int turns = ceil_div(blocks, kChunkBlocks * kWarps);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
        const int chunk = turn * kWarps + (warp & (k_warps - 1)), slab = tiling.slabs > 1 ? turn : 0;
        if (chunk * kChunkBlocks < blocks) {
            // A missing block repeats the chunk's first, with scales of zero.
            const bool present = chunk * kChunkBlocks + t < blocks;
            const int mine = present ? t : 0;
            uint4 x[S::kAhead][kColumnTiles];
            const auto load = [&](int word) {
#pragma unroll
                for (int n = 0; n < kColumnTiles; ++n) {
                    x[word % S::kAhead][n] = (in[n] + (chunk * 32 + mine))[word * 4];
                }
            };
#pragma unroll
            for (int word = 0; word < S::kAhead; ++word) {
                load(word);
            }
            const char * run = stage(slab) + ((warp >> k_shift) * 8 + g) * tiling.run_stride +
                               (chunk - slab * kWarps) * kChunkBytes + mine * kBlockBytes;
            header.transfers[slab % 2].wait(slab / 2 % 2);

            const uint32_t * rows[S::kRun];
            Bf16Scales scales[S::kRun];
#pragma unroll
            for (int i = 0; i < S::kRun; ++i) {
                rows[i] = reinterpret_cast<const uint32_t *>(run + i * tiling.row_stride);
                scales[i] = Bf16Scales(present ? rows[i][0] : 0);
            }
#pragma unroll
            for (int word = 0; word < 8; ++word) {
#pragma unroll
                for (int m = 0; m < kRowTiles; ++m) {
                    const uint4 upper = decode_word(rows[2 * m][1 + word], scales[2 * m][word / 2]);
                    const uint4 lower = decode_word(rows[2 * m + 1][1 + word], scales[2 * m + 1][word / 2]);
#pragma unroll
                    for (int n = 0; n < kColumnTiles; ++n) {
                        const uint4 & b = x[word % S::kAhead][n];
                        mma_bf16(sums[m][n], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
                        mma_bf16(sums[m][n], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
                    }
                }
                if (word + S::kAhead < 8) {
                    load(word + S::kAhead);
                }
            }
        }
        if (turn + 2 < tiling.slabs) {
            __syncthreads();
            request(turn + 2);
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
}

// False, with nothing launched, if this shape does not suit the rows or the GPU.
template <int kRowTiles, int kColumnTiles>
bool launch_tiles(const Queue & queue, const MatmulArgs & args) {
    using S = Shape<kRowTiles, kColumnTiles>;
    MatmulLaunch plan{args};
    int blocks = 0;
    size_t bytes = kWarps * S::kWarpSums * sizeof(float);
    for (int i = 0; i < 3; ++i) {
        const Product & product = args.products[i];
        const int row_bytes = product.matrix.row_bytes();
        Tiling & tiling = plan.tilings[i];
        while (1 << tiling.k_shift < std::min(ceil_div(row_bytes, kChunkBytes), kWarps)) {
            ++tiling.k_shift;
        }
        const int sets = kWarps >> tiling.k_shift;
        tiling.first_block = blocks;
        tiling.row_tiles = ceil_div(product.matrix.rows, S::output_rows(product) * sets);
        tiling.column_tiles = product.pairs_per_row ? args.groups.most() : ceil_div(args.tokens, S::kColumns);
        tiling.slabs = row_bytes % 16 ? 1 : std::max(1, ceil_div(row_bytes, kSlabBytes));
        tiling.row_stride = tiling.slabs > 1 ? kSlabBytes : row_bytes;
        tiling.run_stride = S::kRun * tiling.row_stride | 16; // an odd multiple of 16 makes no bank conflicts
        if (tiling.run_stride % 16) {
            return false;
        }
        blocks += tiling.row_tiles * tiling.column_tiles;
        bytes = std::max(bytes, size_t(std::min(tiling.slabs, 2)) * sets * 8 * tiling.run_stride);
    }
    if (kHeaderBytes + bytes > queue.device.shared_bytes) {
        return false;
    }
    launch(queue, matmul_tile<kRowTiles, kColumnTiles>, blocks, 32 * kWarps, kHeaderBytes + bytes, plan);
    return true;
}

// How many times tiles of 32 rows by 2,048 weights, and this many columns, would fill the GPU.
float waves(const Queue & queue, const MatmulArgs & args, int columns) {
    float work = 0;
    for (const Product & product : args.products) {
        const int column_tiles = product.pairs_per_row ? args.groups.most() : ceil_div(args.tokens, columns);
        work += float(product.matrix.rows + product.up.rows) * std::min(product.matrix.width, 2048) * column_tiles;
    }
    return work / (32 * 2048 * queue.device.sm_count);
}

// More rows in a tile need fewer loads of activations, and fewer rows keep more SMs busy.
template <int kColumnTiles>
void launch_columns(const Queue & queue, const MatmulArgs & args) {
    const float filled = waves(queue, args, 8 * kColumnTiles);
    if constexpr (kColumnTiles < 4) {
        if ((filled >= 16 && launch_tiles<4, kColumnTiles>(queue, args)) ||
            (filled < (kColumnTiles == 1 ? 2.0f : 0.5f) && launch_tiles<1, kColumnTiles>(queue, args))) {
            return;
        }
    }
    launch_tiles<2, kColumnTiles>(queue, args);
}

} // namespace

int group_size(int pairs, int experts) {
    return pairs <= 5 * experts ? 8 : pairs <= 12 * experts ? 16 : 32;
}

void matmul(const Queue & queue, const MatmulArgs & args) {
    // A block's loads of activations are what holds up a small dense product, so those get narrower tiles.
    const int columns =
        args.groups.pairs ? args.groups.size : std::min(args.tokens, waves(queue, args, 32) < 0.6f ? 16 : 32);
    (columns <= 8 ? launch_columns<1> : columns <= 16 ? launch_columns<2> : launch_columns<4>)(queue, args);
}

} // namespace flashrt::batched
