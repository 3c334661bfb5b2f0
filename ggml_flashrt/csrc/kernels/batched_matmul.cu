// NVFP4 matmul for few tokens, dense and grouped. Weights are the wide operand of the MMA, tokens the narrow one.
//
// This is a streaming problem. A block asks for all of its weights at once, and several blocks share an SM, so that
// most of shared memory is always in flight. A block's warps split K into chunks; each reads its own activations
// straight from L2. In a chunk, lane 4g + t takes block t of rows g and g + 8, which makes no bank conflicts.
#include <algorithm>

#include "core/launch.cuh"
#include "core/switches.h"
#include "kernels/batched_epilogue.cuh"

namespace flashrt::batched {
namespace {

constexpr int kWarps = 8;
constexpr int kChunkBytes = kChunkBlocks * kBlockBytes;

// How a product is cut into blocks.
struct Tiling {
    int first_block = 0;
    int k_warps = 1; // warps that share rows; it follows from the width alone
    int row_tiles = 0, column_tiles = 0;
};

struct MatmulLaunch : MatmulArgs {
    Tiling tilings[3];
    int stages; // chunks that a warp holds at once
};

// A warp multiplies kRowTiles x 16 weight rows by kColumnTiles x 8 tokens. For a GLU, half of the rows are up's.
template <int kRowTiles, int kColumnTiles>
struct Shape {
    static constexpr int kRows = 16 * kRowTiles, kColumns = 8 * kColumnTiles;
    static constexpr int kSliceBytes = kRows * kChunkBytes;
    static constexpr int kSumStride = kRows + 4;
    static constexpr int kAhead = kColumnTiles == 1 ? 4 : 2; // words of activations in flight
    static constexpr int kBlocksPerSm = kRowTiles * kColumnTiles <= 2 ? 4 : kRowTiles * kColumnTiles <= 4 ? 3 : 2;

    static_assert(kSumStride * kColumns * sizeof(float) <= kSliceBytes, "a warp's sums reuse its slice of weights");

    static constexpr int output_rows(const Product & product) { return product.up.data ? kRows / 2 : kRows; }
};

// Copies one chunk of a warp's rows. Rows past the end repeat the last one.
template <int kRows>
__device__ __forceinline__ void request_chunk(const Product & product, int expert, int first_row, int chunk,
                                              char * slice) {
    const Matrix & matrix = product.matrix;
    const int row_bytes = matrix.row_bytes(), last_row = matrix.rows - 1;
    const int bytes = min(kChunkBytes, row_bytes - chunk * kChunkBytes);
    const size_t start = expert * matrix.expert_bytes() + chunk * kChunkBytes;
    const uint8_t * halves[2] = {matrix.data + start, (product.up.data ? product.up.data : matrix.data) + start};
    const int skipped = product.up.data ? kRows / 2 : 0;
    const auto source = [&](int row) {
        const bool second = row >= kRows / 2;
        return (second ? halves[1] : halves[0]) +
               size_t(uint32_t(min(first_row + row - (second ? skipped : 0), last_row))) * uint32_t(row_bytes);
    };
    const int lane = threadIdx.x % 32;
    if (row_bytes % 16 == 0) {
#pragma unroll 3
        for (int step = 0; step < kRows * 9; step += 32) {
            const uint32_t piece = step + lane;
            copy_async(slice + 16 * piece, source(piece / 9) + 16 * (piece % 9));
        }
    } else {
#pragma unroll 4
        for (int word = lane; word < kRows * 36; word += 32) {
            if (word % 36 * 4 < bytes) {
                copy_word_async(slice + 4 * word, source(word / 36) + word % 36 * 4);
            }
        }
    }
}

template <int kRowTiles, int kColumnTiles>
__global__ void __launch_bounds__(32 * kWarps, Shape<kRowTiles, kColumnTiles>::kBlocksPerSm)
    matmul_tile(const __grid_constant__ MatmulLaunch args) {
    using S = Shape<kRowTiles, kColumnTiles>;
    extern __shared__ __align__(16) char shared[];
    int32_t * const columns = reinterpret_cast<int32_t *>(shared + args.stages * kWarps * S::kSliceBytes);

    const int which =
        (int(blockIdx.x) >= args.tilings[1].first_block) + (int(blockIdx.x) >= args.tilings[2].first_block);
    const Product & product = args.products[which];
    const Tiling & tiling = args.tilings[which];
    const bool routed = product.pairs_per_row != 0;
    // Blocks that read the same weights are neighbours, and so are the unused groups at the end.
    const uint32_t block = blockIdx.x - tiling.first_block;
    const int row_tile = routed ? block % tiling.row_tiles : block / tiling.column_tiles;
    const int column_tile = routed ? block / tiling.row_tiles : block % tiling.column_tiles;
    pdl_begin(args.constant && !routed);

    Groups::Head head{0, column_tile * S::kColumns};
    if (routed) {
        const int groups = args.groups.counts[args.groups.experts];
        head = args.groups.heads[column_tile];
        if (column_tile >= groups) {
            return;
        }
    }

    const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int k_warps = tiling.k_warps, k_shift = __ffs(k_warps) - 1;
    const int warp_rows = S::output_rows(product), block_rows = warp_rows * kWarps >> k_shift;
    const int first_row = row_tile * block_rows + (warp >> k_shift) * warp_rows;
    const int blocks = product.matrix.blocks(),
              chunks = first_row < product.matrix.rows ? ceil_div(blocks, kChunkBlocks) : 0;
    const auto slice = [&](int stage) { return shared + (stage * kWarps + warp) * S::kSliceBytes; };
    const auto request = [&](int chunk, int stage) {
        if (chunk < chunks) {
            request_chunk<S::kRows>(product, head.expert, first_row, chunk, slice(stage));
        }
        commit_copies();
    };
    const int first_chunk = warp & (k_warps - 1);

    // These loads go first, since the activations' addresses wait for them.
    int32_t members[kColumnTiles];
    int count = args.tokens;
    if (routed) {
        count = args.groups.counts[head.expert];
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
            members[n] = args.groups.members[size_t(head.expert) * args.groups.pairs +
                                             min(head.first + 8 * n + g, args.groups.pairs - 1)];
        }
    }
#pragma unroll 1
    for (int stage = 0; stage < 2; ++stage) {
        request(stage < args.stages ? first_chunk + stage * k_warps : chunks, stage);
    }
    const Epilogue epilogue(product, head.expert);
    pdl_wait();

    count = min(count - head.first, S::kColumns);
    const uint4 * in[kColumnTiles];
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
        const int column = routed ? members[n] : head.first + 8 * n + g;
        const int row = product.pairs_per_row > 1 ? uint32_t(column) / product.pairs_per_row : column;
        in[n] = reinterpret_cast<const uint4 *>(product.in + size_t(row) * staged_width(product.matrix.width)) + t;
        if (warp == 0 && t == 0) {
            columns[8 * n + g] = column;
        }
    }

    float sums[kRowTiles][kColumnTiles][4] = {};
#pragma unroll 1
    for (int chunk = first_chunk, stage = 0; chunk < chunks; chunk += k_warps, stage ^= args.stages - 1) {
        // Where a block or a token is missing, zeros meet whatever the slice holds, which decodes to finite values.
        const int present = chunk * kChunkBlocks + t < blocks ? count : 0;
        uint4 x[S::kAhead][kColumnTiles];
        const auto load = [&](int word) {
#pragma unroll
            for (int n = 0; n < kColumnTiles; ++n) {
                x[word % S::kAhead][n] = 8 * n + g < present ? in[n][chunk * 32 + word * 4] : uint4{};
            }
        };
#pragma unroll
        for (int word = 0; word < S::kAhead; ++word) {
            load(word);
        }
        if (args.stages == 1) {
            await_copies<0>();
        } else {
            await_copies<1>();
        }
        __syncwarp();
        // STAMP3

        const uint32_t * words = reinterpret_cast<const uint32_t *>(slice(stage) + g * kChunkBytes + t * kBlockBytes);
        constexpr int kHalfTileWords = 8 * kChunkBytes / 4;
        Bf16Scales scales[2 * kRowTiles];
#pragma unroll
        for (int half = 0; half < 2 * kRowTiles; ++half) {
            scales[half] = Bf16Scales(words[half * kHalfTileWords]);
        }
#pragma unroll
        for (int word = 0; word < 8; ++word) {
#pragma unroll
            for (int m = 0; m < kRowTiles; ++m) {
                const uint4 upper = decode_word(words[2 * m * kHalfTileWords + 1 + word], scales[2 * m][word / 2]);
                const uint4 lower =
                    decode_word(words[(2 * m + 1) * kHalfTileWords + 1 + word], scales[2 * m + 1][word / 2]);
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
        __syncwarp();
        request(chunk + args.stages * k_warps, stage);
    }

    // STAMP4
    float * const mine = reinterpret_cast<float *>(slice(0));
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                mine[(8 * n + 2 * t + i % 2) * S::kSumStride + 16 * m + g + i / 2 * 8] = sums[m][n][i];
            }
        }
    }
    __syncthreads();

    // STAMP5
    const int quad_shift = __ffs(block_rows / 4) - 1, row_shift = __ffs(warp_rows) - 1;
    for (int item = threadIdx.x; item >> quad_shift < count; item += 32 * kWarps) {
        const int column = item >> quad_shift, row = 4 * item & (block_rows - 1);
        const auto total = [&](int offset) {
            const char * at = shared + (row >> row_shift << k_shift) * S::kSliceBytes +
                              (column * S::kSumStride + (row & (warp_rows - 1)) + offset) * sizeof(float);
            float4 sum{};
#pragma unroll 2
            for (int k = 0; k < k_warps; ++k) {
                sum = sum + *reinterpret_cast<const float4 *>(at + k * S::kSliceBytes);
            }
            return sum;
        };
        if (row_tile * block_rows + row < product.matrix.rows) {
            epilogue.store(columns[column], row_tile * block_rows + row, total(0),
                           product.up.data ? total(warp_rows) : float4{});
        }
    }
}

template <int kRowTiles, int kColumnTiles>
void launch_tiles(const Queue & queue, const MatmulArgs & args) {
    using S = Shape<kRowTiles, kColumnTiles>;
    MatmulLaunch plan{args, {}, 1};
    int blocks = 0;
    for (int i = 0; i < 3; ++i) {
        const Product & product = args.products[i];
        Tiling & tiling = plan.tilings[i];
        const int chunks = ceil_div(product.matrix.blocks(), kChunkBlocks);
        while (tiling.k_warps < std::min(chunks, kWarps)) {
            tiling.k_warps *= 2;
        }
        tiling.first_block = blocks;
        tiling.row_tiles = ceil_div(product.matrix.rows, S::output_rows(product) * kWarps / tiling.k_warps);
        tiling.column_tiles = product.pairs_per_row ? args.groups.most() : ceil_div(args.tokens, S::kColumns);
        blocks += tiling.row_tiles * tiling.column_tiles;
        if (chunks > kWarps && kRowTiles == 2) {
            plan.stages = 2;
        }
    }
    launch(queue, matmul_tile<kRowTiles, kColumnTiles>, blocks, 32 * kWarps,
           plan.stages * kWarps * S::kSliceBytes + S::kColumns * sizeof(int32_t), plan);
}

} // namespace

int group_size(int pairs, int experts) {
    return pairs <= 5 * experts ? 8 : pairs <= 12 * experts ? 16 : 32;
}

void matmul(const Queue & queue, const MatmulArgs & args) {
    const int columns = args.groups.pairs ? args.groups.size : args.tokens;
    const int rows = args.products[0].matrix.rows + args.products[0].up.rows + args.products[1].matrix.rows +
                     args.products[2].matrix.rows;
    if (columns <= 8) {
        launch_tiles<2, 1>(queue, args);
    } else if (columns <= 16) {
        launch_tiles<2, 2>(queue, args);
    } else if (args.groups.pairs || ceil_div(rows, 64) * ceil_div(columns, 32) >=
                                        queue.device.sm_count * switch_number("FRT_T1", 90) / 100) {
        launch_tiles<4, 4>(queue, args); // twice the rows for each load of activations, once the SMs are all busy
    } else {
        launch_tiles<2, 4>(queue, args);
    }
}

} // namespace flashrt::batched
