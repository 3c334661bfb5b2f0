// A lone query on a quantized cache, with the bits of stock's vector kernel.
//
// There the query is quantized too, and each lane of a warp multiplies four values in every 128 of a key. Here four
// lanes share a key. A value's sum runs over all cells of a quarter, or for heads of 64 over every other one.
#include "core/launch.cuh"
#include "kernels/attention/lone_query_quarters.cuh"

namespace flashrt::attention {
namespace {

template <int kHeadSize>
struct Shared {
    static constexpr int kChains = kHeadSize == 64 ? 2 : 1;

    union {
        CellRows<Cells::stored, kHeadSize, kVectorCells> cells[2][kVectorWarps];
        float sums[kMostHeads][kQuarters * kChains][kHeadSize];
    };
    FreshHeads<kHeadSize> fresh;
    typename Parts<kHeadSize, true>::Inbox inbox;
    alignas(16) int queries[kMostHeads][4][kHeadSize / 16 + 4]; // each lane's words
    alignas(16) float2 steps[kMostHeads][kHeadSize / 32];       // and the sum of each block
    alignas(16) float weights[kTileCells][kMostHeads];
    QuarterSoftmax::Shared softmax;
};

// A warp calls this for each block of a query.
template <int kHeadSize>
__device__ __forceinline__ void keep_query(Shared<kHeadSize> & shared, int head, int place, float x) {
    const int lane = threadIdx.x % 32;
    const float step = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fabsf(x)))) * (1.0f / 127.0f);
    reinterpret_cast<int8_t *>(&shared.queries[head][place / 4 % 4][place / 16])[place % 4] =
        step == 0.0f ? 0 : int(roundf(x * reciprocal(step)));
    const auto of_four = [&](int i) { return __shfl_sync(kAllLanes, x, lane % 8 * 4 + i); };
    const float sum = lane_sum<8>(of_four(0) + of_four(1) + of_four(2) + of_four(3));
    if (lane == 0) {
        shared.steps[head][place / 32] = {step, sum};
    }
}

template <int kHeadSize, bool kNibbles>
__device__ __forceinline__ void find_scores(Shared<kHeadSize> & shared, int heads, const Column & column, float cap) {
    constexpr int kBlocks = kHeadSize / 32, kSums = kBlocks < 4 ? 4 : 8;
    constexpr int kBlockBytes = cache_block_bytes(kNibbles ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0);
    const int row = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
    const char * key = reinterpret_cast<const char *>(shared.cells[0][threadIdx.x / 32][row]);
    const float mask = __shfl_sync(kAllLanes, column.mask(), row);
    int words[2 * kBlocks];
    float key_steps[kBlocks];
#pragma unroll
    for (int b = 0; b < kBlocks; ++b) {
        const formats::Words codes(key + b * kBlockBytes + 2 + 4 * part, (b * kBlockBytes + 2) % 4);
        words[2 * b] = kNibbles ? codes[0] & 0x0f0f0f0f : codes[0];
        words[2 * b + 1] = kNibbles ? codes[0] >> 4 & 0x0f0f0f0f : codes[4];
        key_steps[b] = __half2float(formats::read<half>(key + b * kBlockBytes));
    }
#pragma unroll 2
    for (int h = 0; h < heads; ++h) {
        float sums[kSums] = {};
#pragma unroll
        for (int first = 0; first < 2 * kBlocks; first += 4) {
            const uint4 query = *reinterpret_cast<const uint4 *>(&shared.queries[h][part][first]);
            const float4 steps = *reinterpret_cast<const float4 *>(&shared.steps[h][first / 2]);
#pragma unroll
            for (int i = first; i < first + 4; ++i) {
                const float dot = __dp4a(words[i], int(formats::word_of(query, i % 4)), 0);
                const float step = i % 4 < 2 ? steps.x : steps.z, total = i % 4 < 2 ? steps.y : steps.w;
                float & sum = sums[i % kSums];
                sum = kNibbles ? fmaf(key_steps[i / 2], fmaf(step, dot, -total), sum)
                               : fmaf(key_steps[i / 2] * step, dot, sum);
            }
        }
        const float score = capped(lane_sum<4>(tree_sum<kSums>(sums)), cap) + mask;
        if (part == 0) {
            shared.softmax.scores[h][threadIdx.x / 4] = score;
        }
    }
}

// A thread sums two values of kHeads heads.
template <int kHeadSize>
struct ValueSums {
    static constexpr int kChains = Shared<kHeadSize>::kChains, kSets = kQuarterThreads / (kHeadSize / 2 * kChains);
    static constexpr int kHeads = LoneQueryArgs::most_quant_heads(kHeadSize) / kSets;

    int quarter = threadIdx.x / kQuarterThreads, place = threadIdx.x % (kHeadSize / 2) * 2;
    int chain = threadIdx.x / (kHeadSize / 2) % kChains;
    int first_head = threadIdx.x / (kHeadSize / 2 * kChains) % kSets * kHeads;
    float2 sums[kHeads] = {};

    __device__ __forceinline__ void add(const Shared<kHeadSize> & shared, const CacheCodes & codes) {
        struct alignas(4 * kHeads) Weights {
            float of[kHeads];
        };
        const auto * rows = shared.cells[1][4 * quarter] + chain;
#pragma unroll
        for (int cell = 0; cell < 32; cell += kChains) {
            const float2 value = codes.pair(reinterpret_cast<const char *>(rows + cell));
            const auto weights =
                *reinterpret_cast<const Weights *>(&shared.weights[32 * quarter + chain + cell][first_head]);
#pragma unroll
            for (int h = 0; h < kHeads; ++h) {
                const float weight = weights.of[h], fade = shared.softmax.fades[first_head + h][quarter];
                float2 & sum = sums[h];
                sum = cell ? float2{fmaf(weight, value.x, sum.x), fmaf(weight, value.y, sum.y)}
                           : float2{fmaf(fade, sum.x, weight * value.x), fmaf(fade, sum.y, weight * value.y)};
            }
        }
    }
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
    heads.take(shared.fresh, [&](int head, int place, float x) { keep_query(shared, head, place, x * args.scale); });

    ValueSums<kHeadSize> sums;
    const CacheCodes codes(kNibbles ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0, sums.place);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const Column later = column_in(tile + 2 * gridDim.x);
        const bool goes_on = tile + gridDim.x < tiles;
        values.read_ahead(next); // their request has only the scores to hide behind
        keys.land(column);
        find_scores<kHeadSize, kNibbles>(shared, group.count, column, args.cap);
        keys.request(next, goes_on);
        barrier_of<kQuarterThreads>(quarter);
        if (warp % 4 < group.count) {
            shared.weights[32 * quarter + threadIdx.x % 32][warp % 4] = softmax.weigh();
        }
        values.land(column);
        barrier_of<kQuarterThreads>(quarter);
        if (sums.first_head < group.count) {
            sums.add(shared, codes);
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
