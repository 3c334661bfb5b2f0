// What the kernels of prefill attention on Hopper share. A block's rows are a run of queries times the query heads of
// one KV head, and a consumer warpgroup takes 64 of them through tiles of cells.
//
// Rounding Q to F16 is most of stock's error on trained models, so Q goes in as a high and a low half.
#pragma once

#include "core/launch.cuh"
#include "kernels/attention/attention.h"
#include "kernels/attention/cache.h"
#include "kernels/attention/softmax.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace flashrt::attention::prefill {

using namespace sm90;

constexpr int kTileCells = PrefillArgs::kTileCells;
constexpr int kPanelBytes = kTileCells * kRowBytes; // 64 of a head's values for each cell

// A list is its length, then 2 * tile + (whether the tile's mask has anything but zeros).
__device__ __forceinline__ uint16_t * list_of(const PrefillArgs & args, int run, int sequence) {
    return args.tile_lists + (size_t(sequence) * args.runs() + run) * (args.tiles() + 1);
}

// Late queries see the most, so they start first.
__device__ __forceinline__ int own_run() {
    return gridDim.y - 1 - blockIdx.y;
}

// All threads wait for the block's list and copy it. Returns its length.
__device__ __forceinline__ int await_list(const PrefillArgs & args, uint16_t * entries) {
    pdl_wait();
    const uint16_t * list = list_of(args, own_run(), blockIdx.z);
    const int length = uniform(list[0]);
    for (int i = threadIdx.x; i < length; i += blockDim.x) {
        entries[i] = list[1 + i];
    }
    __syncthreads();
    return length;
}

// One of the block's rows. Those that are left over repeat its first query.
struct Row {
    int query, head;
    bool stored;

    __device__ __forceinline__ Row(const PrefillArgs & args, int row) {
        const int ratio = args.heads / args.kv_heads, first = own_run() * args.run_queries();
        stored = row / ratio < args.run_queries() && first + row / ratio < args.queries;
        query = stored ? first + row / ratio : first;
        head = blockIdx.x * ratio + row % ratio;
    }

    __device__ __forceinline__ const float * values(const PrefillArgs & args) const {
        return args.q + blockIdx.z * args.q_sequence_stride + head * args.q_head_stride + query * args.q_query_stride;
    }
};

// A lane's two rows, and their sums so far.
template <int kPanels>
class Sums {
public:
    Softmax<Rounding::prefill> softmax[2];
    float out[kPanels][32] = {};

    // `first_row` is the warp's.
    __device__ __forceinline__ Sums(const PrefillArgs & args, int first_row)
        : args_(args),
          rows_{Row(args, first_row + threadIdx.x % 32 / 4), Row(args, first_row + threadIdx.x % 32 / 4 + 8)} {}

    __device__ const Row & row(int half) const { return rows_[half]; }

    // Scores start from the mask.
    __device__ __forceinline__ void begin(float (&scores)[32], int entry) const {
        if (entry & 1) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const half2 * mask = reinterpret_cast<const half2 *>(args_.mask + blockIdx.z * args_.mask_stride +
                                                                     rows_[half].query * args_.mask_query_stride +
                                                                     entry / 2 * kTileCells) +
                                     threadIdx.x % 4;
#pragma unroll
                for (int n = 0; n < 8; ++n) {
                    const float2 bias = __half22float2(mask[4 * n]);
                    scores[4 * n + 2 * half] = bias.x * kLog2E;
                    scores[4 * n + 2 * half + 1] = bias.y * kLog2E;
                }
            }
        }
    }

    // Turns the scores into weights.
    __device__ __forceinline__ void weigh(float (&scores)[32]) {
        float fades[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float best = softmax[half].top, sum = 0.0f;
#pragma unroll
            for (int n = 0; n < 8; ++n) {
                best = fmaxf(best, fmaxf(scores[4 * n + 2 * half], scores[4 * n + 2 * half + 1]));
            }
            fades[half] = softmax[half].raise(lane_max<4>(best));
#pragma unroll
            for (int n = 0; n < 16; ++n) {
                float & score = scores[n / 2 * 4 + 2 * half + n % 2];
                score = softmax[half].weight(score);
                sum += score;
            }
            softmax[half].add(fades[half], sum);
        }
        if (__any_sync(kAllLanes, fades[0] != 1.0f || fades[1] != 1.0f)) {
#pragma unroll
            for (int i = 0; i < 32 * kPanels; ++i) {
                out[i / 32][i % 32] *= fades[i / 2 % 2];
            }
        }
    }

    __device__ __forceinline__ void add(const float (&scores)[32], const void * tile) {
        const uint64_t values = describe(tile);
        uint4 weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float * p = scores + 8 * i;
            weights[i] = {pack_halves(p[0], p[1]), pack_halves(p[2], p[3]), pack_halves(p[4], p[5]),
                          pack_halves(p[6], p[7])};
            pin(weights[i]);
        }
#pragma unroll
        for (auto & panel : out) {
            pin(panel);
        }
        fence_registers();
#pragma unroll
        for (int i = 0; i < 4 * kPanels; ++i) {
            mma_f16_transposed(out[i % kPanels], weights[i / kPanels],
                               values + (i % kPanels * kPanelBytes + i / kPanels * 16 * kRowBytes) / 16);
        }
        commit_mmas();
        await_mmas<0>();
#pragma unroll
        for (auto & panel : out) {
            pin(panel);
        }
    }

    __device__ __forceinline__ void store() const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Row & own = rows_[half];
            const float sink = args_.sinks ? softmax[half].weight(args_.sinks[own.head] * kLog2E) : 0.0f;
            const float inverse = reciprocal(lane_sum<4>(softmax[half].total) + sink);
            const size_t index = (size_t(blockIdx.z) * args_.queries + own.query) * args_.heads + own.head;
            float2 * to = reinterpret_cast<float2 *>(args_.out + index * 64 * kPanels) + threadIdx.x % 4;
#pragma unroll
            for (int n = 0; n < 8 * kPanels; ++n) {
                const float * sums = out[n / 8] + n % 8 * 4 + 2 * half;
                if (own.stored) {
                    to[4 * n] = {sums[0] * inverse, sums[1] * inverse};
                }
            }
        }
    }

private:
    const PrefillArgs & args_;
    Row rows_[2];
};

} // namespace flashrt::attention::prefill
