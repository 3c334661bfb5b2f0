// A lone query with the bits of stock's vector kernel.
//
// There each warp sums every fourth cell of its quarter apart. Here each of those 16 sums has a warp, which serves up
// to four heads.
#include <array>

#include "core/launch.cuh"
#include "kernels/attention/lone_query_quarters.cuh"

namespace flashrt::attention {
namespace {

constexpr int kWarps = kVectorWarps, kWarpCells = kVectorCells;

// With one buffer, K and V take turns in it.
template <int kHeadSize, int kBuffers>
struct Shared {
    union {
        CellRows<Cells::f16, kHeadSize, kWarpCells> cells[kBuffers];
        float sums[kMostHeads][kHeadSize];
    } warps[kWarps];
    FreshHeads<kHeadSize> fresh;
    typename Parts<kHeadSize, true>::Inbox inbox;
    alignas(16) float queries[kMostHeads][kHeadSize];
    float weights[kMostHeads][kWarps][kWarpCells];
    QuarterSoftmax::Shared softmax;
};

template <int kCount, typename Bits>
__device__ __forceinline__ void widen(const Bits & bits, bool bf16, float * values) {
    const auto pairs = bit_cast<std::array<uint32_t, kCount / 2>>(bits);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
        const float2 pair =
            bf16 ? __bfloat1622float2(bit_cast<nv_bfloat162>(pairs[i])) : __half22float2(bit_cast<half2>(pairs[i]));
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
    }
}

// Where a value of a query goes, so that eight lanes that each read four of their eight use all banks.
constexpr int query_place(int place) {
    return place / 64 * 64 + place / 4 % 2 * 32 + place / 8 % 8 * 4 + place % 4;
}

// Eight lanes share two cells. Each sums 8 values in every 64.
template <int kHeadSize, int kHeads, typename Shared, typename Buffer>
__device__ __forceinline__ void find_scores(Shared & shared, const Buffer & keys, const Column & column,
                                            int first_place, bool bf16, float cap) {
    const int lane = threadIdx.x % 32;
    float sums[2][kHeads] = {};
#pragma unroll
    for (int start = 0; start < kHeadSize; start += 64) {
        float key[2][8];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            widen<8>(keys.piece(lane / 8 + 4 * r, start / 8 + lane % 8), bf16, key[r]);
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
            const float score = capped(lane_sum<8>(sums[r][h]), cap) + mask;
            if (lane % 8 == 0) {
                shared.softmax.scores[h][first_place + 4 * row] = mask == -INFINITY ? mask : score;
            }
        }
    }
}

template <int kHeadSize, int kHeads, typename Shared, typename Buffer>
__device__ __forceinline__ void add_values(Shared & shared, const Buffer & values,
                                           float (&sums)[kHeads][kHeadSize / 32], bool bf16) {
    constexpr int kPerLane = kHeadSize / 32;
    using Bits = std::conditional_t<kPerLane == 8, uint4, std::conditional_t<kPerLane == 4, uint2, uint32_t>>;
    const int place = threadIdx.x % 32 * kPerLane, warp = threadIdx.x / 32;
#pragma unroll
    for (int row = 0; row < kWarpCells; ++row) {
        float value[kPerLane];
        widen<kPerLane>(reinterpret_cast<const Bits *>(&values.piece(row, place / 8))[place % 8 / kPerLane], bf16,
                        value);
#pragma unroll
        for (int h = 0; h < kHeads; ++h) {
            const float weight = shared.weights[h][warp][row];
#pragma unroll
            for (int i = 0; i < kPerLane; ++i) {
                sums[h][i] = row ? fmaf(weight, value[i], sums[h][i])
                                 : fmaf(shared.softmax.fades[h][warp / 4], sums[h][i], weight * value[i]);
            }
        }
    }
}

template <Cells kKind, int kHeadSize, int kHeads, bool kPlain, int kBuffers = 2>
__global__ void __launch_bounds__(32 * kWarps, kHeadSize > 128 ? 1 : 2)
    attend_vectors(const __grid_constant__ LoneQueryArgs args) {
    extern __shared__ __align__(16) char memory[];
    auto & shared = *reinterpret_cast<Shared<kHeadSize, kBuffers> *>(memory);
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
    const CellBuffer<kKind, kHeadSize, kWarpCells> keys(source_of(args, 0, group, shared.fresh),
                                                        shared.warps[warp].cells[0]),
        values(source_of(args, 1, group, shared.fresh), shared.warps[warp].cells[kBuffers - 1]);
    const bool bf16 = kKind == Cells::expanded && args.splitting.form == Splitting::vector_bf16;
    QuarterSoftmax softmax(args, group, shared.softmax);
    HeadTaker<kHeadSize, kPlain> heads(args, group);
    keys.request(column);
    kBuffers == 2 ? values.request(column) : commit_copies();
    const Parts<kHeadSize, true> parts(args, group, shared.inbox, quarter);
    heads.take(shared.fresh,
               [&](int head, int place, float x) { shared.queries[head][query_place(place)] = x * args.scale; });

    float sums[kHeads][kHeadSize / 32] = {};
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const Column later = column_in(tile + 2 * gridDim.x);
        const bool visible = __any_sync(kAllLanes, column.visible());
        keys.land(column);
        if (visible) {
            find_scores<kHeadSize, kHeads>(shared, keys, column, first_place, bf16, kPlain ? 0.0f : args.cap);
        } else if (lane < kHeads * kWarpCells) {
            shared.softmax.scores[lane / kWarpCells][first_place + 4 * (lane % kWarpCells)] = -INFINITY;
        }
        kBuffers == 2 ? keys.request(next) : (values.request(column), commit_copies());
        __syncthreads();
        if (own_head < kHeads) {
            shared.weights[own_head][4 * quarter + lane % 4][lane / 4] = softmax.weigh();
        }
        values.land(column);
        __syncthreads();
        if (visible) {
            add_values<kHeadSize, kHeads>(shared, values, sums, bf16);
        } else {
#pragma unroll
            for (int i = 0; i < kHeads * kHeadSize / 32; ++i) {
                sums[i % kHeads][i / kHeads] *= shared.softmax.fades[i % kHeads][quarter];
            }
        }
        kBuffers == 2 ? values.request(next) : (keys.request(next), commit_copies());
        column = next;
        next = later;
    }

    softmax.finish();
#pragma unroll
    for (int i = 0; i < kHeads * kHeadSize / 32; ++i) {
        const int h = i / (kHeadSize / 32), j = i % (kHeadSize / 32);
        shared.warps[warp].sums[h][lane * (kHeadSize / 32) + j] = softmax.scaled(h, sums[h][j]);
    }
    softmax.send<kHeadSize, kWarps>(parts, group,
                                    [&](int head, int w, int place) { return shared.warps[w].sums[head][place]; });
}

} // namespace

void launch_vectors(const Queue & queue, const Grid & grid, const LoneQueryArgs & args) {
    with_head_size<256>(args.head_size, [&](auto size) {
        auto kernel = attend_vectors<Cells::expanded, size, 2, false>;
        if constexpr (size > 128) {
            if (args.takes_turns) {
                kernel = args.reads_f16() ? attend_vectors<Cells::f16, size, 2, false, 1>
                                          : attend_vectors<Cells::expanded, size, 2, false, 1>;
                return launch_with<Shared<size, 1>, kSharedBytes>(queue, grid, kernel, args);
            }
            kernel = args.reads_f16() ? attend_vectors<Cells::f16, size, 2, false> : kernel;
        } else if (args.is_plain()) {
            kernel = args.group_heads == 1   ? attend_vectors<Cells::f16, size, 1, true>
                     : args.group_heads == 2 ? attend_vectors<Cells::f16, size, 2, true>
                                             : attend_vectors<Cells::f16, size, kMostHeads, true>;
        }
        launch_with<Shared<size, 2>, LoneQueryArgs::room(Splitting::vector, size)>(queue, grid, kernel, args);
    });
}

} // namespace flashrt::attention
