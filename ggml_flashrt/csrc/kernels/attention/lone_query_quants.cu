// A lone query on a short quantized cache. A block takes one of stock's splits, for a few heads.
#include "core/launch.cuh"
#include "kernels/attention/lone_query_quarters.cuh"
#include "kernels/attention/quant_steps.cuh"

namespace flashrt::attention {
namespace {

template <int kHeadSize>
struct Shared {
    static constexpr int kChains = LoneQueryArgs::quant_chains(kHeadSize);

    union {
        CellRows<Cells::stored, kHeadSize, kVectorCells> cells[2][kVectorWarps];
        float sums[kMostHeads][kQuarters * kChains][kHeadSize];
    };
    FreshHeads<kHeadSize> fresh;
    typename Parts<kHeadSize, true>::Inbox inbox;
    QuantQueries<kHeadSize, kMostHeads> queries;
    alignas(16) float weights[kTileCells][kMostHeads];
    QuarterSoftmax::Shared softmax;
};

template <int kHeadSize, bool kNibbles>
__global__ void __launch_bounds__(32 * kVectorWarps, kHeadSize > 128 ? 1 : 2)
    attend_quants(const __grid_constant__ LoneQueryArgs args) {
    extern __shared__ __align__(16) char memory[];
    Shared<kHeadSize> & shared = *reinterpret_cast<Shared<kHeadSize> *>(memory);
    const int warp = warp_index(), quarter = warp / 4, tiles = args.cells / kTileCells;
    const HeadGroup group(args);
    Parts<kHeadSize, true>::open(args, group, shared.inbox);
    pdl_begin(args.unfinished.constant);

    const auto column_in = [&](int tile) {
        return Column(args, tile * kTileCells + kVectorCells * warp + threadIdx.x % kVectorCells, tile < tiles);
    };
    Column column = column_in(blockIdx.x), next = column_in(blockIdx.x + gridDim.x);
    const CellBuffer<Cells::stored, kHeadSize, kVectorCells> keys(source_of(args, 0, group, shared.fresh),
                                                                  shared.cells[0][warp]),
        values(source_of(args, 1, group, shared.fresh), shared.cells[1][warp]);
    QuarterSoftmax softmax(args, group, shared.softmax);
    HeadTaker<kHeadSize, false> heads(args, group);
    const bool has_tiles = int(blockIdx.x) < tiles; // or nothing would wait for the copies
    keys.request(column, has_tiles);
    values.request(column, has_tiles);
    const Parts<kHeadSize, true> parts(args, group, shared.inbox, quarter);
    heads.take(shared.fresh, [&](int head, int place, float x) {
        shared.queries.template keep<kNibbles>(head, place, x * args.scale);
    });

    ValueSums<kHeadSize, LoneQueryArgs::most_quant_heads(kHeadSize)> sums;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const Column later = column_in(tile + 2 * gridDim.x);
        const bool goes_on = tile + gridDim.x < tiles;
        values.read_ahead(next); // their request has only the scores to hide behind
        keys.land(column);
        shared.queries.template score<kNibbles>(shared.cells[0][warp], group.count, [&](int head, float score) {
            shared.softmax.scores[head][kVectorCells * warp + threadIdx.x % 8] =
                capped(score, args.cap) + column.mask();
        });
        keys.request(next, goes_on);
        barrier_of<kQuarterThreads>(quarter);
        if (warp % 4 < group.count) {
            shared.weights[32 * quarter + threadIdx.x % 32][warp % 4] = softmax.weigh();
        }
        values.land(column);
        barrier_of<kQuarterThreads>(quarter);
        if (sums.first_head < group.count) {
            sums.template add<kNibbles>(shared.cells[1][4 * quarter], shared.weights + 32 * quarter,
                                        [&](int head) { return shared.softmax.fades[head][quarter]; });
        }
        barrier_of<kQuarterThreads>(quarter);
        values.request(next, goes_on);
        column = next;
        next = later;
    }

    softmax.finish();
#pragma unroll
    for (int h = 0; h < sums.kHeads; ++h) {
        const int head = sums.first_head + h;
        *reinterpret_cast<float2 *>(&shared.sums[head][quarter * sums.kChains + sums.chain][sums.place]) = {
            softmax.scaled(head, sums.sums[h].x), softmax.scaled(head, sums.sums[h].y)};
    }
    softmax.send<kHeadSize, kQuarters * Shared<kHeadSize>::kChains>(
        parts, group, [&](int head, int i, int place) { return shared.sums[head][i][place]; });
}

} // namespace

void launch_quants(const Queue & queue, const Grid & grid, const LoneQueryArgs & args) {
    with_head_size<256>(args.head_size, [&](auto size) {
        const auto kernel = args.k.type == GGML_TYPE_Q4_0 ? attend_quants<size, true> : attend_quants<size, false>;
        launch_with<Shared<size>, LoneQueryArgs::room(Splitting::vector_quants, size)>(queue, grid, kernel, args);
    });
}

} // namespace flashrt::attention
