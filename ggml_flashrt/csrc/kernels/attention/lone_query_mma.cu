// A lone query on tensor cores: with the bits of stock's MMA kernel, which sums in F16, or to about 20 bits.
//
// A split is a run of tiles. Each of four warps takes cells 16w to 16w + 15 of every 64, for eight heads.
#include "core/launch.cuh"
#include "kernels/attention/lone_query_parts.cuh"
#include "kernels/attention/warp_sums.cuh"

namespace flashrt::attention {
namespace {

constexpr int kHeads = Splitting::kMmaHeads;
constexpr int kWarps = LoneQueryArgs::kMmaWarps;

template <int kHeadSize>
constexpr int kWarpCells = Splitting::mma_tile_cells(kHeadSize) / kCellWarps;

template <int kHeadSize, int kBuffers = 2>
struct Shared : MmaShared<kHeadSize, kWarpCells<kHeadSize>, kHeads, kBuffers> {
    FreshHeads<kHeadSize> fresh;
    typename Parts<kHeadSize, false>::Inbox inbox;
};

template <Cells kKind, int kHeadSize, bool kPrecise, bool kPlain, int kBuffers = 2>
__global__ void __launch_bounds__(32 * kWarps, kHeadSize > 256 ? 1 : 2)
    attend_mmas(const __grid_constant__ LoneQueryArgs args) {
    constexpr int kCells = kWarpCells<kHeadSize>;
    using Buffer = CellBuffer<kKind, kHeadSize, kCells>;
    extern __shared__ __align__(16) char memory[];
    auto & shared = *reinterpret_cast<Shared<kHeadSize, kBuffers> *>(memory);
    const int warp = warp_index(), lane = threadIdx.x % 32, tiles = args.cells / (kCellWarps * kCells);
    const int start = blockIdx.x * tiles / gridDim.x, end = (blockIdx.x + 1) * tiles / gridDim.x;
    const HeadGroup group(args);
    auto & inbox =
        kBuffers == 1 ? *reinterpret_cast<decltype(shared.inbox) *>(memory) : shared.inbox; // unused with one
    Parts<kHeadSize, false>::open(args, group, inbox);
    pdl_begin(args.unfinished.constant);

    const auto column_in = [&](int tile) {
        return Column(args, tile * kCellWarps * kCells + lane % kCells / 16 * 64 + 16 * warp + lane % 16,
                      tile < end && warp < kCellWarps);
    };
    Column column = column_in(start), next = column_in(start + 1);
    auto & cells = shared.warps[warp % kCellWarps].cells;
    const Buffer keys(source_of(args, 0, group, shared.fresh), cells[0]),
        values(source_of(args, 1, group, shared.fresh), cells[kBuffers - 1]);
    const bool has_sinks = args.sinks && end == tiles && warp == 0;
    const auto sink = [&](int h) {
        return has_sinks ? __ldcg(args.sinks + group.first + min(lane % 4 * 2 + h, group.count - 1)) : 0.0f;
    };
    const float2 sinks{sink(0), sink(1)};
    HeadTaker<kHeadSize, kPlain> heads(args, group);
    keys.request(column);
    kBuffers == 1 ? commit_copies() : values.request(column);
    const Parts<kHeadSize, false> parts(args, group, inbox, warp % kHeads);
    heads.take(shared.fresh,
               [&](int head, int place, float x) { shared.template keep_query<kPrecise>(head, place, x, args.scale); });

    if (warp < kCellWarps) {
        WarpSums<kHeadSize, kCells, kHeads, kPrecise, kBuffers> sums(shared, 1);
#pragma unroll 1
        for (int tile = start; tile < end; ++tile) {
            const Column later = column_in(tile + 2);
            const bool visible = __any_sync(kAllLanes, column.visible());
            keys.land(column);
            if (visible) {
                sums.weigh(keys, kPlain ? 0.0f : args.cap, [&](int cell, int) {
                    const float mask = __shfl_sync(kAllLanes, column.mask(), cell);
                    return float2{mask, mask};
                });
            }
            refill<kBuffers>(keys, next, values, column);
            values.land(column);
            if (visible) {
                sums.add(values);
            }
            refill<kBuffers>(values, next, keys, next);
            column = next;
            next = later;
        }
        sums.finish(has_sinks, sinks);
    }
    __syncthreads();

    if (warp < group.count) {
        shared.join_warps(warp, [&](int index, float value) { parts.send(index, value); });
    }
    parts.close();
}

} // namespace

void launch_mmas(const Queue & queue, const Grid & grid, const LoneQueryArgs & args) {
    with_head_size(args.head_size, [&](auto size) {
        if constexpr (size > 256) {
            if (args.takes_turns) { // it forms no cluster, and so needs no inbox
                constexpr size_t kBytes = sizeof(Shared<size, 1>) - sizeof(Shared<size, 1>::inbox);
                return launch_with<char[kBytes], kSharedBytes>(
                    queue, grid, attend_mmas<Cells::expanded, size, false, false, 1>, args);
            }
        }
        auto kernel = attend_mmas<Cells::expanded, size, false, false>;
        if constexpr (size > 128) {
            kernel = args.reads_f16() ? attend_mmas<Cells::f16, size, false, false> : kernel;
        } else if (args.is_plain()) {
            const bool precise = args.splitting.form == Splitting::mma_f32;
            kernel = precise ? attend_mmas<Cells::f16, size, true, true> : attend_mmas<Cells::f16, size, false, true>;
        }
        launch_with<Shared<size>, LoneQueryArgs::room(Splitting::mma_f16, size)>(queue, grid, kernel, args);
    });
}

} // namespace flashrt::attention
