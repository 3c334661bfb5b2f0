// A lone query on tensor cores: with the bits of stock's MMA kernel, which sums in F16, or to about 20 bits.
//
// A split is a run of tiles. Each of four warps keeps a softmax of its own over cells 16w to 16w + 15 of every 64,
// and copies them itself. Cells are the rows of the MMAs, and eight heads their columns. The precise form sums
// in F32, and takes Q and the weights as a high and a low half.
#include "core/launch.cuh"
#include "kernels/attention/lone_query_parts.cuh"

namespace flashrt::attention {
namespace {

constexpr int kHeads = Splitting::kMmaHeads;
constexpr int kCellWarps = 4, kWarps = LoneQueryArgs::kMmaWarps;

template <int kHeadSize>
constexpr int kWarpCells = Splitting::mma_tile_cells(kHeadSize) / kCellWarps;

constexpr float kLowGain = 2048.0f, kWeightGain = 16384.0f; // keep low halves out of F16's subnormals

template <int kHeadSize>
struct Shared {
    union {
        CellRows<Cells::f16, kHeadSize, kWarpCells<kHeadSize>> cells[2];
        float sums[kHeads][kHeadSize + 4];
    } warps[kCellWarps];
    FreshHeads<kHeadSize> fresh;
    typename Parts<kHeadSize, false>::Inbox inbox;
    alignas(16) half queries[2][kHeads][kHeadSize + 8]; // high and low
    float tops[kHeads][kCellWarps], totals[kHeads][kCellWarps];
};

// The output for 16 of a head's values: rows g and g + 8, of heads 2t and 2t + 1.
template <bool kPrecise>
struct Sums {
    uint32_t pairs[2] = {};

    __device__ void scale(float2 by) {
        for (uint32_t & pair : pairs) {
            pair = scale_pair(pair, by.x, by.y);
        }
    }
    __device__ void add(uint4 values, const uint2 (&weights)[2]) { mma_f16(pairs, values, weights[0].x, weights[0].y); }
    __device__ float operator[](int i) const {
        const half2 pair = bit_cast<half2>(pairs[i / 2]);
        return i % 2 ? __high2float(pair) : __low2float(pair);
    }
};

template <>
struct Sums<true> {
    float sums[4] = {};

    __device__ void scale(float2 by) {
        for (int i = 0; i < 4; ++i) {
            sums[i] *= i % 2 ? by.y : by.x;
        }
    }
    __device__ void add(uint4 values, const uint2 (&weights)[2]) {
        mma_f16(sums, values, weights[1].x, weights[1].y);
        mma_f16(sums, values, weights[0].x, weights[0].y);
    }
    __device__ float operator[](int i) const { return sums[i] * (1.0f / kWeightGain); }
};

// Over the eight lanes that share t.
template <typename Combine>
__device__ __forceinline__ float over_rows(float x, Combine combine) {
#pragma unroll
    for (int step = 16; step >= 4; step /= 2) {
        x = combine(x, __shfl_xor_sync(kAllLanes, x, step));
    }
    return x;
}

template <typename Buffer, int kHeadSize, bool kPrecise>
class WarpSums {
public:
    static constexpr int kRuns = kWarpCells<kHeadSize> / 16;

    // Turns a tile's keys into weights, and scales what was summed so far to their largest score.
    __device__ __forceinline__ void weigh(const Shared<kHeadSize> & shared, const Buffer & keys,
                                          const Column & column) {
        const int lane = threadIdx.x % 32;
        float scores[kRuns][4] = {}, low[kRuns][4] = {};
#pragma unroll
        for (int turn = 0; turn < kHeadSize / 16; turn += 2) {
            const int i = kHeadSize > 256 ? turn ^ 16 : turn; // stock takes the second 256 values first
            const auto query = [&](int part) {
                return load_tiles<false>(&shared.queries[part][lane % 8][16 * i + lane / 8 * 8]);
            };
            const uint4 high_q = query(0), low_q = kPrecise ? query(1) : uint4{};
#pragma unroll
            for (int n = 0; n < 2 * kRuns; ++n) {
                const int run = n % kRuns, step = n / kRuns;
                const uint4 key = load_tiles<false>(&keys.piece(16 * run + lane % 16, 2 * (i + step) + lane / 16));
                mma_f16(scores[run], key, step ? high_q.z : high_q.x, step ? high_q.w : high_q.y);
                if constexpr (kPrecise) {
                    mma_f16(low[run], key, step ? low_q.z : low_q.x, step ? low_q.w : low_q.y);
                }
            }
        }
        float p[2 * kRuns][2]; // rows g + 8r, of the lane's two heads
#pragma unroll
        for (int r = 0; r < 2 * kRuns; ++r) {
            const float mask = __shfl_sync(kAllLanes, column.mask(), 8 * r + lane / 4);
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                const float score = scores[r / 2][r % 2 * 2 + h];
                p[r][h] = (kPrecise ? fmaf(low[r / 2][r % 2 * 2 + h], 1.0f / kLowGain, score) : score) + mask;
            }
        }
        float kept[2];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const float best =
                fmaxf(fmaxf(p[0][h], p[1][h]), fmaxf(p[2 * kRuns - 2][h], p[2 * kRuns - 1][h])) + kHeadroom;
            kept[h] = softmax_[h].raise(over_rows(best, fmaxf));
            float sum = 0.0f;
#pragma unroll
            for (int r = 0; r < 2 * kRuns; ++r) {
                sum += p[r][h] = softmax_[h].weight(p[r][h]);
            }
            softmax_[h].add(kept[h], sum);
        }
        scale(kept);
#pragma unroll
        for (int r = 0; r < 2 * kRuns; ++r) {
            const float gain = kPrecise ? kWeightGain : 1.0f;
            const half2 high = __floats2half2_rn(p[r][0] * gain, p[r][1] * gain);
            const half2 rest =
                __floats2half2_rn(p[r][0] * gain - __low2float(high), p[r][1] * gain - __high2float(high));
#pragma unroll
            for (int part = 0; part <= kPrecise; ++part) {
                uint2 & weights = weights_[r / 2][part];
                (r % 2 ? weights.y : weights.x) = transpose_tile(bit_cast<uint32_t>(part ? rest : high));
            }
        }
    }

    __device__ __forceinline__ void add(const Buffer & values) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
#pragma unroll
            for (int i = 0; i < kHeadSize / 16; ++i) {
                const int row = 16 * run + lane / 16 * 8 + lane % 8;
                sums_[i].add(load_tiles<true>(&values.piece(row, 2 * i + lane / 8 % 2)), weights_[run]);
            }
        }
    }

    // Meets the lane's two `sinks`, if any, and leaves the warp's results in shared memory.
    __device__ __forceinline__ void finish(Shared<kHeadSize> & shared, bool has_sinks, float2 sinks) {
        const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        float kept[2] = {1.0f, 1.0f};
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            softmax_[h].total = over_rows(softmax_[h].total, [](float a, float b) { return a + b; });
            if (has_sinks) {
                kept[h] = softmax_[h].meet_sink(h ? sinks.y : sinks.x);
            }
            if (g == 0) {
                shared.tops[2 * t + h][warp] = softmax_[h].top;
                shared.totals[2 * t + h][warp] = softmax_[h].total;
            }
        }
        scale(kept);
#pragma unroll
        for (int i = 0; i < kHeadSize / 4; ++i) {
            shared.warps[warp].sums[2 * t + i % 2][i / 2 * 8 + g] = sums_[i / 4][i % 4];
        }
    }

private:
    __device__ __forceinline__ void scale(const float (&by)[2]) {
#pragma unroll
        for (auto & sums : sums_) {
            sums.scale({by[0], by[1]});
        }
    }

    Sums<kPrecise> sums_[kHeadSize / 16];
    uint2 weights_[kRuns][2]; // of each run of 16 cells, high and low
    Softmax<Rounding::stock_mma> softmax_[2];
};

template <Cells kKind, int kHeadSize, bool kPrecise, bool kPlain>
__global__ void __launch_bounds__(32 * kWarps, kHeadSize > 256 ? 1 : 2)
    attend_mmas(const __grid_constant__ LoneQueryArgs args) {
    constexpr int kCells = kWarpCells<kHeadSize>;
    using Buffer = CellBuffer<kKind, kHeadSize, kCells>;
    extern __shared__ __align__(16) char memory[];
    Shared<kHeadSize> & shared = *reinterpret_cast<Shared<kHeadSize> *>(memory);
    const int warp = warp_index(), lane = threadIdx.x % 32, tiles = args.cells / (kCellWarps * kCells);
    const int start = blockIdx.x * tiles / gridDim.x, end = (blockIdx.x + 1) * tiles / gridDim.x;
    const HeadGroup group(args);
    Parts<kHeadSize, false>::open(args, group, shared.inbox);
    pdl_begin(args.unfinished.constant);

    const auto column_in = [&](int tile) {
        return Column(args, tile * kCellWarps * kCells + lane % kCells / 16 * 64 + 16 * warp + lane % 16,
                      tile < end && warp < kCellWarps);
    };
    Column column = column_in(start), next = column_in(start + 1);
    auto & cells = shared.warps[warp % kCellWarps].cells;
    const Buffer keys(args, 0, group.kv_head, cells[0], shared.fresh),
        values(args, 1, group.kv_head, cells[1], shared.fresh);
    const bool has_sinks = args.sinks && end == tiles && warp == 0;
    const auto sink = [&](int h) {
        return has_sinks ? __ldcg(args.sinks + group.first + min(lane % 4 * 2 + h, group.count - 1)) : 0.0f;
    };
    const float2 sinks{sink(0), sink(1)};
    HeadTaker<kHeadSize, kPlain> heads(args, group);
    keys.request(column);
    values.request(column);
    const Parts<kHeadSize, false> parts(args, group, shared.inbox, warp % kHeads);
    heads.take(shared.fresh, [&](int head, int place, float x) {
        const half high = kPrecise ? __float2half(x * args.scale) : scaled_query(x, args.scale);
        shared.queries[0][head][place] = high;
        if constexpr (kPrecise) {
            shared.queries[1][head][place] = __float2half((x * args.scale - __half2float(high)) * kLowGain);
        }
    });

    if (warp < kCellWarps) {
        WarpSums<Buffer, kHeadSize, kPrecise> sums;
#pragma unroll 1
        for (int tile = start; tile < end; ++tile) {
            const Column later = column_in(tile + 2);
            const bool visible = __any_sync(kAllLanes, column.visible());
            keys.land(column);
            if (visible) {
                sums.weigh(shared, keys, column);
            }
            keys.request(next);
            values.land(column);
            if (visible) {
                sums.add(values);
            }
            values.request(next);
            column = next;
            next = later;
        }
        sums.finish(shared, has_sinks, sinks);
    }
    __syncthreads();

    if (warp < group.count) {
        const float * tops = shared.tops[warp];
        const float top = fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
        float totals[kCellWarps], sums[kHeadSize / 32] = {};
#pragma unroll
        for (int w = 0; w < kCellWarps; ++w) {
            const float gain = __expf(tops[w] - top);
            totals[w] = gain * shared.totals[warp][w];
#pragma unroll
            for (int i = 0; i < kHeadSize / 32; ++i) {
                sums[i] = fmaf(shared.warps[w].sums[warp][32 * i + lane], gain, sums[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < kHeadSize / 32; ++i) {
            parts.send(32 * i + lane, sums[i]);
        }
        if (lane < 2) {
            parts.send(kHeadSize + lane, lane ? tree_sum<kCellWarps>(totals) : top);
        }
    }
    parts.close();
}

} // namespace

void launch_mmas(const Queue & queue, const Grid & grid, const LoneQueryArgs & args) {
    with_head_size(args.head_size, [&](auto size) {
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
