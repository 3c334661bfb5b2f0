// Attention on tensor cores, for a few rows: the heads of one query, or of several.
//
// Each of four warps keeps a softmax of its own over the cells that it copies. Cells are the rows of the MMAs, and each
// tile of eight rows their columns. The precise form sums in F32, and takes Q and the weights as a high and a low half.
// The other one has the bits of stock's MMA kernel, which sums in F16.
#pragma once

#include "kernels/attention/cells.cuh"
#include "kernels/attention/softmax.cuh"

namespace flashrt::attention {

constexpr int kCellWarps = 4;
constexpr float kWeightGain = 16384.0f; // as kLowGain

// With one buffer, K and V take turns in it.
template <int kHeadSize, int kCells, int kRows, int kBuffers>
struct MmaShared {
    union {
        CellRows<Cells::f16, kHeadSize, kCells> cells[kBuffers];
        float sums[kRows][kHeadSize + 4];
    } warps[kCellWarps];
    alignas(16) half queries[2][kRows][kHeadSize + 8]; // high and low
    float tops[kRows][kCellWarps], totals[kRows][kCellWarps];

    template <bool kPrecise>
    __device__ __forceinline__ void keep_query(int row, int place, float x, float scale) {
        const half high = queries[0][row][place] = kPrecise ? __float2half(x * scale) : scaled_query(x, scale);
        if constexpr (kPrecise) {
            queries[1][row][place] = __float2half((x * scale - __half2float(high)) * kLowGain);
        }
    }

    // A warp calls `send(index, value)` with a row's unnormalized values, then its largest score and its sum.
    template <typename Send>
    __device__ __forceinline__ void join_warps(int row, Send send) const {
        const int lane = threadIdx.x % 32;
        const float top = fmaxf(fmaxf(tops[row][0], tops[row][1]), fmaxf(tops[row][2], tops[row][3]));
        float scaled_totals[kCellWarps], sums[kHeadSize / 32] = {};
#pragma unroll
        for (int w = 0; w < kCellWarps; ++w) {
            const float gain = __expf(tops[row][w] - top);
            scaled_totals[w] = gain * totals[row][w];
#pragma unroll
            for (int i = 0; i < kHeadSize / 32; ++i) {
                sums[i] = fmaf(warps[w].sums[row][32 * i + lane], gain, sums[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < kHeadSize / 32; ++i) {
            send(32 * i + lane, sums[i]);
        }
        if (lane < 2) {
            send(kHeadSize + lane, lane ? tree_sum<kCellWarps>(scaled_totals) : top);
        }
    }
};

// Requests `column` of a buffer that is done with. If it shares its place, the `other` gets its turn instead.
template <int kBuffers, typename Buffer>
__device__ __forceinline__ void refill(const Buffer & done, const Column & column, const Buffer & other,
                                       const Column & others_column) {
    if constexpr (kBuffers == 1) {
        other.request(others_column);
        commit_copies(); // so that it is the last request but one
    } else {
        done.request(column);
    }
}

// The output for 16 of a head's values: values g and g + 8, of rows 2t and 2t + 1.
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

template <int kHeadSize, int kCells, int kRows, bool kPrecise, int kBuffers>
class WarpSums {
public:
    // Only the first `tiles` tiles of rows are worked on.
    __device__ __forceinline__ WarpSums(MmaShared<kHeadSize, kCells, kRows, kBuffers> & shared, int tiles)
        : shared_(shared), tiles_(tiles) {}

    // Turns keys into weights, and scales what was summed so far to their largest score. `masks_of(cell, row)` gives
    // the mask for that row and the next.
    template <typename Buffer, typename MasksOf>
    __device__ __forceinline__ void weigh(const Buffer & keys, float cap, MasksOf masks_of) {
        const int lane = threadIdx.x % 32;
        float scores[kTiles][kRuns][4] = {}, low[kTiles][kRuns][4] = {};
#pragma unroll
        for (int turn = 0; turn < kHeadSize / 16; turn += 2) {
            const int i = kHeadSize > 256 ? turn ^ 16 : turn; // stock takes the second 256 values first
            uint4 key[2 * kRuns];
#pragma unroll
            for (int n = 0; n < 2 * kRuns; ++n) {
                key[n] = load_tiles<false>(&keys.piece(n % kRuns * 16 + lane % 16, 2 * (i + n / kRuns) + lane / 16));
            }
            each_tile([&](int tile) {
                const auto query = [&](int part) {
                    return load_tiles<false>(&shared_.queries[part][8 * tile + lane % 8][16 * i + lane / 8 * 8]);
                };
                const uint4 high_q = query(0), low_q = kPrecise ? query(1) : uint4{};
#pragma unroll
                for (int n = 0; n < 2 * kRuns; ++n) {
                    const int run = n % kRuns, step = n / kRuns;
                    mma_f16(scores[tile][run], key[n], step ? high_q.z : high_q.x, step ? high_q.w : high_q.y);
                    if constexpr (kPrecise) {
                        mma_f16(low[tile][run], key[n], step ? low_q.z : low_q.x, step ? low_q.w : low_q.y);
                    }
                }
            });
        }
        each_tile([&](int tile) {
            float p[2 * kRuns][2]; // cells g + 8r, of the lane's two rows
#pragma unroll
            for (int r = 0; r < 2 * kRuns; ++r) {
                const float2 masks = masks_of(8 * r + lane / 4, 8 * tile + lane % 4 * 2);
#pragma unroll
                for (int h = 0; h < 2; ++h) {
                    float score = scores[tile][r / 2][r % 2 * 2 + h];
                    score = kPrecise ? fmaf(low[tile][r / 2][r % 2 * 2 + h], 1.0f / kLowGain, score) : score;
                    p[r][h] = capped<kPrecise>(score, cap) + (h ? masks.y : masks.x);
                }
            }
            take_scores(tile, p);
        });
    }

    template <typename Buffer>
    __device__ __forceinline__ void add(const Buffer & values) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
#pragma unroll
            for (int i = 0; i < kHeadSize / 16; ++i) {
                const int cell = 16 * run + lane / 16 * 8 + lane % 8;
                const uint4 tiles = load_tiles<true>(&values.piece(cell, 2 * i + lane / 8 % 2));
                each_tile([&](int tile) { sums_[tile][i].add(tiles, weights_[tile][run]); });
            }
        }
    }

    // Meets the lane's two `sinks`, if any, and leaves the warp's results in shared memory.
    __device__ __forceinline__ void finish(bool has_sinks = false, float2 sinks = {}) {
        const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
        each_tile([&](int tile) {
            const int row = 8 * tile + 2 * t;
            float kept[2] = {1.0f, 1.0f};
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                auto & softmax = softmax_[tile][h];
                softmax.total = over_rows(softmax.total, [](float a, float b) { return a + b; });
                if (has_sinks) {
                    kept[h] = softmax.meet_sink(h ? sinks.y : sinks.x);
                }
                if (g == 0) {
                    shared_.tops[row + h][warp] = softmax.top;
                    shared_.totals[row + h][warp] = softmax.total;
                }
            }
            scale(tile, kept);
#pragma unroll
            for (int i = 0; i < kHeadSize / 4; ++i) {
                shared_.warps[warp].sums[row + i % 2][i / 2 * 8 + g] = sums_[tile][i / 4][i % 4];
            }
        });
    }

private:
    static constexpr int kRuns = kCells / 16, kTiles = kRows / 8;

    template <typename Use>
    __device__ __forceinline__ void each_tile(Use use) const {
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
            if (tile == 0 || tile < tiles_) {
                use(tile);
            }
        }
    }

    __device__ __forceinline__ void take_scores(int tile, float (&p)[2 * kRuns][2]) {
        float kept[2];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            auto & softmax = softmax_[tile][h];
            const float best =
                fmaxf(fmaxf(p[0][h], p[1][h]), fmaxf(p[2 * kRuns - 2][h], p[2 * kRuns - 1][h])) + kHeadroom;
            kept[h] = softmax.raise(over_rows(best, fmaxf));
            float sum = 0.0f;
#pragma unroll
            for (int r = 0; r < 2 * kRuns; ++r) {
                sum += p[r][h] = softmax.weight(p[r][h]);
            }
            softmax.add(kept[h], sum);
        }
        if (kTiles == 1 || __any_sync(kAllLanes, kept[0] != 1.0f || kept[1] != 1.0f)) {
            scale(tile, kept);
        }
#pragma unroll
        for (int r = 0; r < 2 * kRuns; ++r) {
            const float gain = kPrecise ? kWeightGain : 1.0f;
            const half2 high = __floats2half2_rn(p[r][0] * gain, p[r][1] * gain);
            const half2 rest =
                __floats2half2_rn(p[r][0] * gain - __low2float(high), p[r][1] * gain - __high2float(high));
#pragma unroll
            for (int part = 0; part <= kPrecise; ++part) {
                uint2 & weights = weights_[tile][r / 2][part];
                (r % 2 ? weights.y : weights.x) = transpose_tile(bit_cast<uint32_t>(part ? rest : high));
            }
        }
    }

    __device__ __forceinline__ void scale(int tile, const float (&by)[2]) {
#pragma unroll
        for (auto & sums : sums_[tile]) {
            sums.scale({by[0], by[1]});
        }
    }

    MmaShared<kHeadSize, kCells, kRows, kBuffers> & shared_;
    int tiles_;
    Sums<kPrecise> sums_[kTiles][kHeadSize / 16];
    uint2 weights_[kTiles][kRuns][2]; // of each run of 16 cells, high and low
    Softmax<Rounding::stock_mma> softmax_[kTiles][2];
};

} // namespace flashrt::attention
