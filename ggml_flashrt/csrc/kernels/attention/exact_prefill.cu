// Prefill attention with the bits of stock's MMA kernel. It passes over the tiles of cells that no row of a block sees.
//
// Stock lays all pairs of (64 rows, 64 cells) end to end, and gives each of its blocks an equal stretch. A tile of rows
// starts on the cells that its first block has reached, and wraps around. Its pieces are joined from the last to the
// first. Here one block takes all pieces of a tile of rows, in that order.
#include "core/launch.cuh"
#include "kernels/attention/cache.h"
#include "kernels/attention/mask_tiles.cuh"
#include "kernels/attention/softmax.cuh"

namespace flashrt::attention {
namespace {

constexpr int kTileCells = ExactPrefillArgs::kTileCells;
constexpr int kThreads = 2 * Splitting::kTileRows;

template <int kHeadSize>
struct Shared {
    using Tile = uint4[kTileCells][kHeadSize / 8]; // a row's pieces are permuted
    Tile keys[2], values[2];
    uint8_t states[ExactPrefillArgs::kMostTiles];
};

using State = Softmax<Rounding::stock_mma>;

// A lane's rows g and g + 8 of its warp's 16, in one of stock's pieces.
template <int kHeadSize>
struct Piece {
    using Tile = typename Shared<kHeadSize>::Tile;

    uint32_t sums[kHeadSize / 8][2] = {}; // F16 pairs
    State softmax[2];

    __device__ __forceinline__ void scale(int row, float by) {
#pragma unroll
        for (auto & pairs : sums) {
            pairs[row] = scale_pair(pairs[row], by, by);
        }
    }

    // `masks` are null for a tile whose mask is all zero.
    __device__ __forceinline__ void add(const uint4 (&q)[kHeadSize / 16], const Tile & keys, const Tile & values,
                                        const half2 * const (&masks)[2]) {
        const int lane = threadIdx.x % 32;
        float p[kTileCells / 8][4] = {};
#pragma unroll
        for (int i = 0; i < kHeadSize / 16; i += 2) {
#pragma unroll
            for (int n = 0; n < kTileCells / 8; ++n) {
                const uint4 key = load_tiles<false>(&keys[8 * n + lane % 8][(2 * i + lane / 8) ^ lane % 8]);
                mma_f16(p[n], q[i], key.x, key.y);
                mma_f16(p[n], q[i + 1], key.z, key.w);
            }
        }
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float best = -INFINITY, sum = 0.0f;
#pragma unroll
            for (int n = 0; n < kTileCells / 8; ++n) {
                const float2 mask = masks[0] ? __half22float2(masks[row][4 * n]) : float2{};
                best = fmaxf(best, fmaxf(p[n][2 * row] += mask.x, p[n][2 * row + 1] += mask.y));
            }
            const float kept = softmax[row].raise(lane_max<4>(best + kHeadroom));
#pragma unroll
            for (int i = 0; i < kTileCells / 4; ++i) {
                float & x = p[i / 2][2 * row + i % 2];
                sum += x = softmax[row].weight(x);
            }
            softmax[row].add(kept, sum);
            scale(row, kept);
        }
#pragma unroll
        for (int k = 0; k < kTileCells / 16; ++k) {
            const auto pair = [&](int n, int i) { return bit_cast<uint32_t>(__floats2half2_rn(p[n][i], p[n][i + 1])); };
            const uint4 weights{pair(2 * k, 0), pair(2 * k, 2), pair(2 * k + 1, 0), pair(2 * k + 1, 2)};
#pragma unroll
            for (int n = 0; n < kHeadSize / 8; n += 2) {
                const uint4 value = load_tiles<true>(&values[16 * k + lane % 16][(n + lane / 16) ^ lane % 8]);
                mma_f16(sums[n], weights, value.x, value.y);
                mma_f16(sums[n + 1], weights, value.z, value.w);
            }
        }
    }
};

template <int kHeadSize>
__global__ void __launch_bounds__(kThreads, 2) attend_rows(const __grid_constant__ ExactPrefillArgs args) {
    extern __shared__ __align__(16) char memory[];
    auto & shared = *reinterpret_cast<Shared<kHeadSize> *>(memory);
    const int ratio = args.heads / args.kv_heads, group_heads = args.splitting.group_heads;
    const int groups = ceil_div(ratio, group_heads), run_queries = Splitting::kTileRows / group_heads;
    const int run = gridDim.y - 1 - blockIdx.y; // late queries see the most, so they start first
    const int kv_head = blockIdx.x / groups, sequence = blockIdx.z, t = threadIdx.x % 4, tiles = args.tiles();
    pdl_wait();
    classify_tiles(args, sequence, run * run_queries, run_queries, shared.states);

    int queries[2], heads[2];
    bool stored[2];
    uint4 q[kHeadSize / 16];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        const int index = threadIdx.x / 32 * 16 + 8 * row + threadIdx.x % 32 / 4;
        const int query = run * run_queries + index / group_heads;
        const int head = blockIdx.x % groups * group_heads + index % group_heads;
        stored[row] = query < args.queries && head < ratio;
        queries[row] = min(query, args.queries - 1);
        heads[row] = kv_head * ratio + min(head, ratio - 1);
        const float * from = args.q + sequence * args.q_sequence_stride + heads[row] * args.q_head_stride +
                             queries[row] * args.q_query_stride;
#pragma unroll
        for (int i = 0; i < kHeadSize / 8; ++i) {
            const float2 x = reinterpret_cast<const float2 *>(from)[4 * i + t];
            reinterpret_cast<uint32_t *>(&q[i / 2])[i % 2 * 2 + row] =
                bit_cast<uint32_t>(half2(scaled_query(x.x, args.scale), scaled_query(x.y, args.scale)));
        }
    }
    __syncthreads();

    constexpr int kPieces = kHeadSize / 8;
    const int own_piece = threadIdx.x % kPieces;
    const CacheReader keys(args.k, sequence, kv_head, own_piece), values(args.v, sequence, kv_head, own_piece);
    const auto request = [&](int tile, int stage) {
#pragma unroll
        for (int first = 0; tile >= 0 && first < kTileCells; first += kThreads / kPieces) {
            const int row = first + threadIdx.x / kPieces, cell = cell_of(args, sequence, tile * kTileCells + row);
            keys.copy(&shared.keys[stage][row][own_piece ^ row % 8], cell);
            values.copy(&shared.values[stage][row][own_piece ^ row % 8], cell);
        }
        commit_copies();
    };

    // Places in stock's line of work, and where the stretch that holds one starts.
    const int64_t blocks = args.splitting.count, all = int64_t(gridDim.x) * gridDim.y * gridDim.z * tiles;
    const int64_t first = ((int64_t(sequence) * gridDim.x + blockIdx.x) * gridDim.y + run) * tiles;
    const auto stretch_of = [&](int64_t place) { return ((place + 1) * blocks - 1) / all * all / blocks; };
    const int turn = (first - stretch_of(first)) % tiles;

    float out[kHeadSize / 8][4] = {};
    State softmax[2];
#pragma unroll 1
    for (int end = tiles, start; end > 0; end = start) {
        int step = start = max(stretch_of(first + end - 1) - first, int64_t(0));
        const auto next_visible = [&] {
            while (step < end) {
                const int tile = turn + step < tiles ? turn + step : turn + step - tiles;
                ++step;
                if (shared.states[tile] & kTileIsVisible) {
                    return tile;
                }
            }
            return -1;
        };
        Piece<kHeadSize> piece;
        int tile = next_visible();
        __syncthreads();
        request(tile, 0);
#pragma unroll 1
        for (int stage = 0, next; tile >= 0; stage ^= 1, tile = next) {
            await_copies<0>();
            __syncthreads();
            request(next = next_visible(), stage ^ 1);
            const auto mask = [&](int row) {
                const uint16_t * start =
                    args.mask + sequence * args.mask_stride + queries[row] * args.mask_query_stride;
                return shared.states[tile] & kTileIsBiased
                           ? reinterpret_cast<const half2 *>(start + tile * kTileCells) + t
                           : nullptr;
            };
            piece.add(q, shared.keys[stage], shared.values[stage], {mask(0), mask(1)});
        }
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            State & own = piece.softmax[row];
            own.total = lane_sum<4>(own.total);
            if (args.sinks && end == tiles) {
                piece.scale(row, own.meet_sink(args.sinks[heads[row]]));
            }
            const State::Blend blend = softmax[row].merge(own);
#pragma unroll
            for (int n = 0; n < kHeadSize / 8; ++n) {
                const float2 sum = __half22float2(bit_cast<half2>(piece.sums[n][row]));
                out[n][2 * row] = blend(out[n][2 * row], sum.x + 0.0f);
                out[n][2 * row + 1] = blend(out[n][2 * row + 1], sum.y + 0.0f);
            }
        }
    }

#pragma unroll
    for (int row = 0; row < 2; ++row) {
        const size_t head = (size_t(sequence) * args.queries + queries[row]) * args.heads + heads[row];
        const float inverse = reciprocal(softmax[row].total);
#pragma unroll
        for (int n = 0; stored[row] && n < kHeadSize / 8; ++n) {
            reinterpret_cast<float2 *>(args.out + head * kHeadSize)[4 * n + t] = {out[n][2 * row] * inverse,
                                                                                  out[n][2 * row + 1] * inverse};
        }
    }
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const ExactPrefillArgs & args) {
    with_head_size<128>(args.head_size, [&](auto size) {
        launch_with<Shared<size>, kSharedBytes>(queue, grid, attend_rows<size>, args);
    });
}

} // namespace flashrt::attention
