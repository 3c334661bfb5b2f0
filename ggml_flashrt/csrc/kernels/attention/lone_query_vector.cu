// A lone query with the bits of stock's vector kernel.
//
// There, split s takes tiles s, s + splits, and so on. Each of its four warps keeps a softmax of its own over a quarter
// of a tile, and sums every fourth cell apart. Here each of those 16 sums has a warp, which serves up to four heads.
#include <array>

#include "core/launch.cuh"
#include "kernels/attention/lone_query_parts.cuh"

namespace flashrt::attention {
namespace {

constexpr int kQuarters = 4, kWarps = LoneQueryArgs::kVectorWarps, kWarpCells = kTileCells / kWarps;
constexpr int kMostHeads = LoneQueryArgs::kMostVectorHeads;

template <int kHeadSize>
struct Shared {
    union {
        CellRows<kHeadSize, kWarpCells> cells[2];
        float sums[kMostHeads][kHeadSize];
    } warps[kWarps];
    FreshHeads<kHeadSize> fresh;
    typename Parts<kHeadSize, true>::Inbox inbox;
    alignas(16) float queries[kMostHeads][kHeadSize];
    float scores[kMostHeads][kTileCells], weights[kMostHeads][kWarps][kWarpCells];
    float fades[kMostHeads][kQuarters], tops[kMostHeads][kQuarters], totals[kMostHeads][kQuarters];
};

template <int kCount, typename Bits>
__device__ __forceinline__ void widen(const Bits & bits, float * values) {
    const auto halves = bit_cast<std::array<half2, kCount / 2>>(bits);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
        values[2 * i] = __low2float(halves[i]);
        values[2 * i + 1] = __high2float(halves[i]);
    }
}

// Where a value of a query goes, so that eight lanes that each read four of their eight use all banks.
constexpr int query_place(int place) {
    return place / 64 * 64 + place / 4 % 2 * 32 + place / 8 % 8 * 4 + place % 4;
}

// Eight lanes share two cells. Each sums 8 values in every 64.
template <int kHeadSize, int kHeads, typename Buffer>
__device__ __forceinline__ void find_scores(Shared<kHeadSize> & shared, const Buffer & keys, const Column & column,
                                            int first_place) {
    const int lane = threadIdx.x % 32;
    float sums[2][kHeads] = {};
#pragma unroll
    for (int start = 0; start < kHeadSize; start += 64) {
        float key[2][8];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            widen<8>(keys.piece(lane / 8 + 4 * r, start / 8 + lane % 8), key[r]);
        }
#pragma unroll
        for (int n = 0; n < 2 * kHeads; ++n) {
            const int h = n / 2, i = n % 2 * 4;
            const float4 q =
                *reinterpret_cast<const float4 *>(&shared.queries[h][query_place(start + i) + lane % 8 * 4]);
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const float * k = key[r] + i;
                sums[r][h] = fmaf(q.w, k[3], fmaf(q.z, k[2], fmaf(q.y, k[1], fmaf(q.x, k[0], sums[r][h]))));
            }
        }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int row = lane / 8 + 4 * r;
        const float mask = __shfl_sync(kAllLanes, column.mask(), row);
#pragma unroll
        for (int h = 0; h < kHeads; ++h) {
            const float score = lane_sum<8>(sums[r][h]) + mask;
            if (lane % 8 == 0) {
                shared.scores[h][first_place + 4 * row] = mask == -INFINITY ? mask : score;
            }
        }
    }
}

template <int kHeadSize, int kHeads, typename Buffer>
__device__ __forceinline__ void add_values(Shared<kHeadSize> & shared, const Buffer & values,
                                           float (&sums)[kHeads][kHeadSize / 32]) {
    constexpr int kPerLane = kHeadSize / 32;
    using Bits = std::conditional_t<kPerLane == 4, uint2, uint32_t>;
    const int place = threadIdx.x % 32 * kPerLane, warp = threadIdx.x / 32;
#pragma unroll
    for (int row = 0; row < kWarpCells; ++row) {
        float value[kPerLane];
        widen<kPerLane>(reinterpret_cast<const Bits *>(&values.piece(row, place / 8))[place % 8 / kPerLane], value);
#pragma unroll
        for (int h = 0; h < kHeads; ++h) {
            const float weight = shared.weights[h][warp][row];
#pragma unroll
            for (int i = 0; i < kPerLane; ++i) {
                sums[h][i] = row ? fmaf(weight, value[i], sums[h][i])
                                 : fmaf(shared.fades[h][warp / 4], sums[h][i], weight * value[i]);
            }
        }
    }
}

template <typename Cache, int kHeadSize, int kHeads>
__global__ void __launch_bounds__(32 * kWarps, 2) attend_vectors(const __grid_constant__ LoneQueryArgs args) {
    extern __shared__ __align__(16) char memory[];
    Shared<kHeadSize> & shared = *reinterpret_cast<Shared<kHeadSize> *>(memory);
    const int warp = warp_index(), lane = threadIdx.x % 32, quarter = warp / 4, tiles = args.cells / kTileCells;
    const int own_head = warp % 4; // whose softmax this warp keeps, for its quarter
    const HeadGroup group(args);
    Parts<kHeadSize, true>::open(args, group, shared.inbox);
    pdl_begin(args.unfinished.constant);

    const int first_place = 32 * quarter + warp % 4;
    const auto column_in = [&](int tile) {
        return Column(args, tile * kTileCells + first_place + 4 * (lane % kWarpCells), tile < tiles);
    };
    Column column = column_in(blockIdx.x), next = column_in(blockIdx.x + gridDim.x);
    const CellBuffer<Cache, kHeadSize, kWarpCells> keys(args, 0, group.kv_head, shared.warps[warp].cells[0],
                                                        shared.fresh),
        values(args, 1, group.kv_head, shared.warps[warp].cells[1], shared.fresh);
    const bool sinks = args.sinks && blockIdx.x == 0 && quarter == 0 && own_head < group.count;
    const float sink = sinks ? __ldcg(args.sinks + group.first + own_head) : 0.0f;
    HeadTaker<kHeadSize> heads(args, group);
    keys.request(column);
    values.request(column);
    const Parts<kHeadSize, true> parts(args, group, shared.inbox, threadIdx.x / kHeadSize % kHeads);
    heads.take(shared.fresh,
               [&](int head, int place, float x) { shared.queries[head][query_place(place)] = x * args.scale; });

    float sums[kHeads][kHeadSize / 32] = {};
    Softmax<Rounding::stock_vector> softmax;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const Column later = column_in(tile + 2 * gridDim.x);
        const bool visible = __any_sync(kAllLanes, column.visible());
        keys.land(column);
        if (visible) {
            find_scores<kHeadSize, kHeads>(shared, keys, column, first_place);
        } else if (lane < kHeads * kWarpCells) {
            shared.scores[lane / kWarpCells][first_place + 4 * (lane % kWarpCells)] = -INFINITY;
        }
        keys.request(next);
        __syncthreads();
        if (own_head < kHeads) {
            const float score = shared.scores[own_head][32 * quarter + lane];
            const float kept = softmax.raise(warp_max(score + kHeadroom)), weight = softmax.weight(score);
            softmax.add(kept, weight);
            shared.weights[own_head][4 * quarter + lane % 4][lane / 4] = weight;
            if (lane == 0) {
                shared.fades[own_head][quarter] = kept;
            }
        }
        values.land(column);
        __syncthreads();
        if (visible) {
            add_values<kHeadSize, kHeads>(shared, values, sums);
        } else {
#pragma unroll
            for (int i = 0; i < kHeads * kHeadSize / 32; ++i) {
                sums[i % kHeads][i / kHeads] *= shared.fades[i % kHeads][quarter];
            }
        }
        values.request(next);
        column = next;
        next = later;
    }

    // The first quarter of the first split meets the sink. Each quarter is then scaled to the block's largest score.
    const float sunk = sinks ? softmax.meet_sink(sink, lane == 0) : 1.0f;
    if (lane == 0) {
        shared.tops[own_head][quarter] = softmax.top;
        shared.scores[own_head][quarter] = sunk;
    }
    __syncthreads();
    const auto block_top = [&](int head) {
        const float * tops = shared.tops[head];
        return fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
    };
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
        const float gain = softmax.fade(shared.tops[h][quarter] - block_top(h));
#pragma unroll
        for (int i = 0; i < kHeadSize / 32; ++i) {
            shared.warps[warp].sums[h][lane * (kHeadSize / 32) + i] = sums[h][i] * shared.scores[h][quarter] * gain;
        }
        if (h == own_head) {
            const float total = lane_sum(softmax.total * gain);
            if (lane == 0) {
                shared.totals[h][quarter] = total;
            }
        }
    }
    __syncthreads();
    if (const int head = threadIdx.x / kHeadSize, place = threadIdx.x % kHeadSize; head < group.count) {
        float sum = 0.0f;
#pragma unroll
        for (int w = 0; w < kWarps; ++w) {
            sum += shared.warps[w].sums[head][place];
        }
        parts.send(place, sum);
        if (place < 2) {
            parts.send(kHeadSize + place, place ? tree_sum<kQuarters>(shared.totals[head]) : block_top(head));
        }
    }
    parts.close();
}

} // namespace

void launch_vectors(const Queue & queue, const Grid & grid, const LoneQueryArgs & args) {
    with_cache(args, [&](auto cache, auto size) {
        using Cache = decltype(cache);
        const auto kernel = args.group_heads == 1   ? attend_vectors<Cache, size, 1>
                            : args.group_heads == 2 ? attend_vectors<Cache, size, 2>
                                                    : attend_vectors<Cache, size, kMostHeads>;
        launch_with<Shared<size>, kSharedBytes>(queue, grid, kernel, args);
    });
}

} // namespace flashrt::attention
