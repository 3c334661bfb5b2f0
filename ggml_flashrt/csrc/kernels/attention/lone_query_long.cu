// A lone query on a long quantized cache, with the bits of stock's vector kernel.
//
// Stock's splits are too few to fill the GPU, but each of its four warps sums a quarter of every tile by itself. So a
// block takes one quarter of one split, and decodes its cells once for eight heads. Its warps work on three rounds of
// two tiles at a time, with one barrier between the turns:
//
//   warps 0 to 7    find the scores of round r
//   warps 8 to 11   find the weights of round r - 1, and copy K of round r + 1 and V of round r
//   warps 12 to 15  sum V of round r - 2
#include "core/launch.cuh"
#include "kernels/attention/quant_steps.cuh"

namespace flashrt::attention {
namespace {

constexpr int kHeads = LongQuantsArgs::kHeads, kThreads = LongQuantsArgs::kThreads;
constexpr int kRoundTiles = 2, kRoundCells = 32 * kRoundTiles, kWarpCells = kRoundCells / 4; // that one copies

template <int kHeadSize>
struct Shared {
    CellRows<Cells::stored, kHeadSize, kWarpCells> keys[2][4], values[3][4];
    FreshHeads<kHeadSize> fresh;
    QuantQueries<kHeadSize, kHeads> queries;
    float scores[2][kHeads][kRoundCells], masks[2][kRoundCells];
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
        const Column first = own_column(0), second = own_column(1);
        HeadTaker<kHeadSize, false> heads(args_, group_);
        if (warp_ / 4 == 2) {
            buffer(keys, shared_.keys, 0).request(first, rounds_ > 0);
            buffer(keys, shared_.keys, 1).request(second, rounds_ > 1);
            buffer(values, shared_.values, 0).request(first, rounds_ > 0);
        }
        heads.take(shared_.fresh, [&](int head, int place, float x) {
            shared_.queries.template keep<kNibbles>(head, place, x * args_.scale);
        });
        if (warp_ < 8) {
            find_scores();
        } else if (warp_ < 12) {
            copy_and_weigh(keys, values, first, second);
        } else {
            sum_values();
        }
    }

private:
    using Buffer = CellBuffer<Cells::stored, kHeadSize, kWarpCells>;

    static __device__ __forceinline__ void end_turn() { barrier_of<kThreads>(); }

    // Of the cell that the lane copies.
    __device__ __forceinline__ Column own_column(int round) const {
        const int cell = warp_ % 4 * kWarpCells + threadIdx.x % kWarpCells;
        const int tile = blockIdx.x / 4 + (kRoundTiles * round + cell / 32) * args_.splitting.count;
        return Column(args_, tile * kTileCells + blockIdx.x % 4 * 32 + cell % 32, tile < args_.cells / kTileCells);
    }

    template <int kSlots>
    __device__ __forceinline__ Buffer buffer(const CellSource & source, typename Buffer::Rows (&slots)[kSlots][4],
                                             uint32_t round) const {
        return Buffer(source, slots[round % kSlots][warp_ % 4]);
    }

    __device__ __forceinline__ float * part_of(int head) const {
        return args_.parts + (size_t(group_.first + head) * gridDim.x + blockIdx.x) * args_.quarter_floats();
    }

    __device__ __forceinline__ void find_scores() const {
        end_turn();
#pragma unroll 1
        for (int round = 0; round < rounds_; ++round) {
            shared_.queries.template score<kNibbles>(
                shared_.keys[round % 2][warp_ / 2] + warp_ % 2 * 8, group_.count,
                [&](int head, float score) { shared_.scores[round % 2][head][8 * warp_ + threadIdx.x % 8] = score; });
            end_turn();
        }
        end_turn();
        end_turn();
    }

    // Each warp keeps the softmax of two heads. The last fades are those of the sinks.
    __device__ __forceinline__ void copy_and_weigh(const CellSource & keys, const CellSource & values, Column now,
                                                   Column next) const {
        const int lane = threadIdx.x % 32, first = warp_ % 4 * 2;
        Softmax<Rounding::stock_vector> softmax[2];
        Column before;
        buffer(keys, shared_.keys, 0).template land<2>(now);
        end_turn();
#pragma unroll 1
        for (int round = 0; round <= rounds_; ++round) {
            const Column later = own_column(round + 2);
            if (lane < kWarpCells) {
                shared_.masks[round % 2][warp_ % 4 * kWarpCells + lane] = now.mask();
            }
            if (round) {
                weigh((round - 1) % 2, first, softmax);
            }
            buffer(keys, shared_.keys, round + 1).land(next);
            buffer(values, shared_.values, round + 2).land(before);
            end_turn();
            buffer(keys, shared_.keys, round + 2).request(later, round + 2 < rounds_);
            buffer(values, shared_.values, round + 1).request(next, round + 1 < rounds_);
            before = now, now = next, next = later;
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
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

    // What lies in the place of a head that the block lacks is weighed too, and never used.
    __device__ __forceinline__ void weigh(int slot, int first, Softmax<Rounding::stock_vector> (&softmax)[2]) const {
        const int lane = threadIdx.x % 32;
        float scores[kRoundTiles][2], tops[kRoundTiles][2];
#pragma unroll
        for (int i = 0; i < 2 * kRoundTiles; ++i) {
            const int cell = i / 2 * 32 + lane;
            scores[i / 2][i % 2] =
                capped(shared_.scores[slot][first + i % 2][cell], args_.cap) + shared_.masks[slot][cell];
            tops[i / 2][i % 2] = warp_max(scores[i / 2][i % 2] + kHeadroom);
        }
#pragma unroll
        for (int tile = 0; tile < kRoundTiles; ++tile) {
            float kept[2], weights[2];
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                kept[h] = softmax[h].raise(tops[tile][h]);
                softmax[h].add(kept[h], weights[h] = softmax[h].weight(scores[tile][h]));
            }
            *reinterpret_cast<float2 *>(&shared_.weights[slot][32 * tile + lane][first]) = {weights[0], weights[1]};
            if (lane == 0) {
                *reinterpret_cast<float2 *>(&shared_.fades[slot][tile][first]) = {kept[0], kept[1]};
            }
        }
    }

    __device__ __forceinline__ void sum_values() const {
        ValueSums<kHeadSize, kHeads> sums;
        end_turn();
        end_turn();
        end_turn();
#pragma unroll 1
        for (int round = 0; round < rounds_; ++round) {
#pragma unroll 1
            for (int tile = 0; tile < kRoundTiles && sums.first_head < group_.count; ++tile) {
                sums.template add<kNibbles>(shared_.values[round % 3][2 * tile], shared_.weights[round % 2] + 32 * tile,
                                            [&](int head) { return shared_.fades[round % 2][tile][head]; });
            }
            end_turn();
        }
#pragma unroll
        for (int h = 0; h < sums.kHeads; ++h) {
            if (const int head = sums.first_head + h; head < group_.count) {
                const float sunk = shared_.fades[rounds_ % 2][0][head];
                *reinterpret_cast<float2 *>(part_of(head) + sums.chain * kHeadSize +
                                            sums.place) = {sums.sums[h].x * sunk, sums.sums[h].y * sunk};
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
