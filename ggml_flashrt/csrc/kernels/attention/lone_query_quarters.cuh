// The softmax of stock's vector kernel. Split s takes tiles s, s + splits, and so on, and each of its four warps keeps
// a softmax of its own over a quarter of a tile. Here a quarter has four warps, one for the softmax of each head.
#pragma once

#include "kernels/attention/lone_query_parts.cuh"

namespace flashrt::attention {

constexpr int kQuarters = 4, kQuarterThreads = 128, kMostHeads = LoneQueryArgs::kMostVectorHeads;
constexpr int kVectorWarps = LoneQueryArgs::kVectorWarps, kVectorCells = kTileCells / kVectorWarps; // of a warp

class QuarterSoftmax {
public:
    struct Shared {
        float scores[kMostHeads][kTileCells];
        float fades[kMostHeads][kQuarters], tops[kMostHeads][kQuarters], totals[kMostHeads][kQuarters];
    };

    __device__ __forceinline__ QuarterSoftmax(const LoneQueryArgs & args, const HeadGroup & group, Shared & shared)
        : shared_(shared), quarter_(warp_index() / 4), head_(warp_index() % 4),
          sinks_(args.sinks && blockIdx.x == 0 && quarter_ == 0 && head_ < group.count),
          sink_(sinks_ ? __ldcg(args.sinks + group.first + head_) : 0.0f) {}

    // Returns the weight of the lane's cell, and leaves in `fades` what earlier sums are to be scaled by.
    __device__ __forceinline__ float weigh() {
        const float score = shared_.scores[head_][32 * quarter_ + threadIdx.x % 32];
        const float kept = softmax_.raise(warp_max(score + kHeadroom)), weight = softmax_.weight(score);
        softmax_.add(kept, weight);
        if (threadIdx.x % 32 == 0) {
            shared_.fades[head_][quarter_] = kept;
        }
        return weight;
    }

    // The first quarter of the first split meets the sink. All threads call this, after the last tile.
    __device__ __forceinline__ void finish() {
        const float sunk = sinks_ ? softmax_.meet_sink(sink_, threadIdx.x % 32 == 0) : 1.0f;
        if (threadIdx.x % 32 == 0) {
            shared_.tops[head_][quarter_] = softmax_.top;
            shared_.scores[head_][32 * quarter_] = sunk;
        }
        __syncthreads();
        const float total = lane_sum(softmax_.total * gain(head_));
        if (threadIdx.x % 32 == 0) {
            shared_.totals[head_][quarter_] = total;
        }
    }

    // A sum of this quarter's, scaled to the block's largest score.
    __device__ __forceinline__ float scaled(int head, float sum) const {
        return sum * shared_.scores[head][32 * quarter_] * gain(head);
    }

    // Adds up each value's kCount scaled sums, which `sum_of(head, i, place)` gives. A quarter sends a head.
    template <int kHeadSize, int kCount, typename SumOf>
    __device__ __forceinline__ void send(const Parts<kHeadSize, true> & parts, const HeadGroup & group,
                                         SumOf sum_of) const {
        const int thread = threadIdx.x % kQuarterThreads;
        __syncthreads();
        if (quarter_ < group.count) {
#pragma unroll
            for (int place = thread; place < kHeadSize; place += kQuarterThreads) {
                float sum = 0.0f;
#pragma unroll
                for (int i = 0; i < kCount; ++i) {
                    sum += sum_of(quarter_, i, place);
                }
                parts.send(place, sum);
            }
            if (thread < 2) {
                parts.send(kHeadSize + thread, thread ? tree_sum<kQuarters>(shared_.totals[quarter_]) : top(quarter_));
            }
        }
        parts.close();
    }

private:
    __device__ __forceinline__ float top(int head) const {
        const float * tops = shared_.tops[head];
        return fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
    }

    __device__ __forceinline__ float gain(int head) const {
        return softmax_.fade(shared_.tops[head][quarter_] - top(head));
    }

    Shared & shared_;
    int quarter_, head_;
    bool sinks_;
    float sink_;
    Softmax<Rounding::stock_vector> softmax_;
};

} // namespace flashrt::attention
