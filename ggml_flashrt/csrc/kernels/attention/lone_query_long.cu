// A lone query on a long quantized cache, with the bits of stock's vector kernel.
//
// Stock's splits are too few to fill the GPU, but each of its four warps sums a quarter of every tile by itself. So a
// block takes one quarter of one split, and decodes its cells once for eight heads. Its warps work on three rounds of
// two tiles at a time, with one barrier between the turns:
//
//   warps 0 to 3   copy K, and find the scores   of round r
//   warps 8 and 9  copy V, and find the weights  of round r - 1
//   warps 4 to 7   sum V                         of round r - 2
#include "core/launch.cuh"
#include "kernels/attention/quant_steps.cuh"

namespace flashrt::attention {
namespace {

constexpr int kHeads = LongQuantsArgs::kHeads, kThreads = LongQuantsArgs::kThreads;
constexpr int kRoundTiles = 2, kRoundCells = 32 * kRoundTiles, kKeyCells = kRoundCells / 4; // of a warp

template <int kHeadSize>
struct Shared {
    CellRows<Cells::stored, kHeadSize, kKeyCells> keys[2][4];
    CellRows<Cells::stored, kHeadSize, 32> values[3][kRoundTiles];
    FreshHeads<kHeadSize> fresh;
    QuantQueries<kHeadSize, kHeads> queries;
    float scores[2][kHeads][kRoundCells];
    alignas(32) float weights[2][kRoundCells][kHeads];
    alignas(16) float fades[2][kRoundTiles][kHeads];
};

template <int kHeadSize, bool kNibbles>
class Quarter {
public:
    __device__ __forceinline__ Quarter(const LongQuantsArgs & args, Shared<kHeadSize> & shared)
        : args_(args), shared_(shared), group_(args), warp_(warp_index()),
          rounds_(ceil_div(args.cells / kTileCells - blockIdx.x / 4, kRoundTiles * args.splitting.count)) {}

    __device__ __forceinline__ void run() const {
        const CellSource keys = source_of(args_, 0, group_, shared_.fresh),
                         values = source_of(args_, 1, group_, shared_.fresh);
        const Column first = column_in(0), second = column_in(1);
        HeadTaker<kHeadSize, false> heads(args_, group_);
        if (warp_ < 4) {
            key_buffer(keys, 0).request(first, rounds_ > 0);
            key_buffer(keys, 1).request(second, rounds_ > 1);
        } else if (warp_ >= 8) {
            value_buffer(values, 0).request(first, rounds_ > 0);
            value_buffer(values, 1).request(second, rounds_ > 1);
        }
        heads.take(shared_.fresh,
                   [&](int head, int place, float x) { shared_.queries.keep(head, place, x * args_.scale); });
        if (warp_ < 4) {
            find_scores(keys, first, second);
        } else if (warp_ >= 8) {
            find_weights(values, first, second);
        } else {
            sum_values();
        }
    }

private:
    static __device__ __forceinline__ void end_turn() { barrier_of<kThreads>(); }

    // Of the cell that the lane copies.
    __device__ __forceinline__ Column column_in(int round) const {
        const int cell = warp_ < 4 ? kKeyCells * warp_ + threadIdx.x % kKeyCells : threadIdx.x % kRoundCells;
        const int tile = blockIdx.x / 4 + (kRoundTiles * round + cell / 32) * args_.splitting.count;
        return Column(args_, tile * kTileCells + blockIdx.x % 4 * 32 + cell % 32, tile < args_.cells / kTileCells);
    }

    __device__ __forceinline__ auto key_buffer(const CellSource & source, int round) const {
        return CellBuffer<Cells::stored, kHeadSize, kKeyCells>(source, shared_.keys[round % 2][warp_]);
    }

    __device__ __forceinline__ auto value_buffer(const CellSource & source, int round) const {
        return CellBuffer<Cells::stored, kHeadSize, 32>(source, shared_.values[round % 3][warp_ % 2]);
    }

    __device__ __forceinline__ float * part_of(int head) const {
        return args_.parts + (size_t(group_.first + head) * gridDim.x + blockIdx.x) * args_.quarter_floats();
    }

    __device__ __forceinline__ void find_scores(const CellSource & source, Column column, Column next) const {
#pragma unroll 1
        for (int round = 0; round < rounds_; ++round) {
            const Column later = column_in(round + 2);
            const auto keys = key_buffer(source, round);
            keys.land(column);
            shared_.queries.template score<kNibbles>(
                shared_.keys[round % 2][warp_], group_.count, column, args_.cap,
                [&](int head, int row, float score) { shared_.scores[round % 2][head][kKeyCells * warp_ + row] = score; });
            keys.request(later, round + 2 < rounds_);
            column = next;
            next = later;
            end_turn();
        }
        end_turn();
        end_turn();
    }

    // Each warp keeps the softmax of half the heads. The last fades are those of the sinks.
    __device__ __forceinline__ void find_weights(const CellSource & source, Column column, Column next) const {
        const int lane = threadIdx.x % 32, first = warp_ % 2 * (kHeads / 2);
        Softmax<Rounding::stock_vector> softmax[kHeads / 2];
        end_turn();
#pragma unroll 1
        for (int round = 0; round < rounds_; ++round) {
            const Column later = column_in(round + 2);
#pragma unroll
            for (int tile = 0; tile < kRoundTiles; ++tile) {
#pragma unroll
                for (int h = 0; h < kHeads / 2; ++h) {
                    const float score =
                        first + h < group_.count ? shared_.scores[round % 2][first + h][32 * tile + lane] : 0.0f;
                    const float kept = softmax[h].raise(warp_max(score + kHeadroom)), weight = softmax[h].weight(score);
                    softmax[h].add(kept, weight);
                    shared_.weights[round % 2][32 * tile + lane][first + h] = weight;
                    if (lane == 0) {
                        shared_.fades[round % 2][tile][first + h] = kept;
                    }
                }
            }
            value_buffer(source, round).land(column);
            end_turn();
            value_buffer(source, round + 2).request(later, round + 2 < rounds_);
            column = next;
            next = later;
        }
#pragma unroll
        for (int h = 0; h < kHeads / 2; ++h) {
            if (const int head = first + h; head < group_.count) {
                const bool sinks = args_.sinks && blockIdx.x == 0;
                const float sunk = sinks ? softmax[h].meet_sink(args_.sinks[group_.first + head], lane == 0) : 1.0f;
                float * const stats = part_of(head) + args_.quarter_sums();
                stats[lane] = softmax[h].total;
                if (lane == 0) {
                    stats[32] = softmax[h].top;
                    shared_.fades[rounds_ % 2][0][head] = sunk;
                }
            }
        }
        end_turn();
    }

    __device__ __forceinline__ void sum_values() const {
        ValueSums<kHeadSize, kHeads> sums;
        end_turn();
        end_turn();
#pragma unroll 1
        for (int round = 0; round < rounds_; ++round) {
#pragma unroll 1
            for (int tile = 0; tile < kRoundTiles && sums.first_head < group_.count; ++tile) {
                sums.template add<kNibbles>(shared_.values[round % 3][tile], shared_.weights[round % 2] + 32 * tile,
                                            [&](int head) { return shared_.fades[round % 2][tile][head]; });
            }
            end_turn();
        }
#pragma unroll
        for (int h = 0; h < sums.kHeads; ++h) {
            if (const int head = sums.first_head + h; head < group_.count) {
                const float sunk = shared_.fades[rounds_ % 2][0][head];
                *reinterpret_cast<float2 *>(part_of(head) + sums.chain * kHeadSize + sums.place) = {
                    sums.sums[h].x * sunk, sums.sums[h].y * sunk};
            }
        }
    }

    const LongQuantsArgs & args_;
    Shared<kHeadSize> & shared_;
    HeadGroup group_;
    int warp_, rounds_;
};

template <int kHeadSize, bool kNibbles>
__global__ void __launch_bounds__(kThreads, 2) attend_long_quants(const __grid_constant__ LongQuantsArgs args) {
    extern __shared__ __align__(32) char memory[];
    pdl_begin(args.unfinished.constant);
    Quarter<kHeadSize, kNibbles>(args, *reinterpret_cast<Shared<kHeadSize> *>(memory)).run();
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const LongQuantsArgs & args) {
    with_head_size<256>(args.head_size, [&](auto size) {
        const bool nibbles = args.k.type == GGML_TYPE_Q4_0;
        launch_with<Shared<size>, LongQuantsArgs::kRoom>(
            queue, grid, nibbles ? attend_long_quants<size, true> : attend_long_quants<size, false>, args);
    });
}

} // namespace flashrt::attention
