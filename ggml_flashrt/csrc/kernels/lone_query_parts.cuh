// How the splits of a lone query become its output.
#pragma once

#include "kernels/cluster.cuh"
#include "kernels/lone_query.cuh"
#include "kernels/transfer.cuh"

namespace flashrt::one_token {

// Joins one value of a head's parts, which lie kStride floats apart, in the order of the form's own kernel.
template <bool kVector, int kStride>
__device__ __forceinline__ float join(const float * values, const float * stats, int count) {
    constexpr int kTogether = 4;
    const auto stats_of = [&](int part) {
        return part < count ? *reinterpret_cast<const float2 *>(stats + part * kStride) : float2{kNoScore, 0.0f};
    };
    float top = kNoScore, value = 0.0f, total = 0.0f;
#pragma unroll 1
    for (int first = 0; kVector && first < count; first += kTogether) {
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
            top = fmaxf(top, stats_of(first + i).x);
        }
    }
#pragma unroll 2
    for (int first = 0; first < count; first += kTogether) {
#pragma unroll
        for (int part = first; part < first + kTogether; ++part) {
            const float2 its = stats_of(part);
            const float its_value = part < count ? values[part * kStride] : -0.0f; // which changes no bit
            if constexpr (kVector) {
                const float gain = __expf(its.x - top);
                value = fmaf(gain, its_value, value);
                total = fmaf(gain, its.y, total);
            } else {
                const float kept = raise_top(top, its.x), gain = fade(its.x - top);
                value = fmaf(kept, value, gain * its_value);
                total = fmaf(kept, total, gain * its.y);
            }
        }
    }
    return value * reciprocal(total);
}

// Takes a block's parts to where they are joined: scratch, or in a cluster the block of split (head % splits).
template <int kHeadSize, bool kVector>
class Parts {
public:
    static constexpr int kStride = kHeadSize + 4;

    struct Inbox {
        float parts[16][kStride];
        Barrier landed;
        int heads;
    };

    // All threads call this first.
    static __device__ __forceinline__ void open(const SplitLaunch & args, const HeadGroup & group, Inbox & inbox) {
        if (args.clustered) {
            if (threadIdx.x == 32 * Splitting::kMmaHeads - 1) {
                inbox.heads = (group.count + gridDim.x - 1 - blockIdx.x) / gridDim.x;
                inbox.landed.init(1);
                inbox.landed.arrive_expecting(inbox.heads * gridDim.x * (kHeadSize + 2) * sizeof(float));
            }
            cluster::announce();
        }
    }

    // All threads call this once, each with the head of the group that it will send values of, if any.
    __device__ __forceinline__ Parts(const SplitLaunch & args, const HeadGroup & group, Inbox & inbox, uint32_t head)
        : args_(args), inbox_(inbox), first_head_(group.first) {
        const uint32_t splits = gridDim.x, part = kVector ? blockIdx.x : splits - 1 - blockIdx.x;
        if (args.clustered) {
            place_ = cluster::in_block(inbox.parts[head / splits * splits + part], head % splits);
            barrier_ = cluster::in_block(&inbox.landed, head % splits);
            cluster::await_others();
        } else {
            place_ = ((group.first + head) * splits + part) * kStride;
        }
        keep_here(place_);
        keep_here(barrier_);
    }

    // A part is the head's values, then its largest score and its sum.
    __device__ __forceinline__ void send(int index, float value) const {
        if (args_.clustered) {
            cluster::send(place_ + index * sizeof(float), value, barrier_);
        } else {
            args_.parts[place_ + index] = value;
        }
    }

    // All threads call this last.
    __device__ __forceinline__ void close() const {
        for (int item = threadIdx.x; args_.clustered && item < inbox_.heads * kHeadSize; item += blockDim.x) {
            const int head = item / kHeadSize * gridDim.x, place = item % kHeadSize;
            inbox_.landed.wait();
            args_.out[(first_head_ + head + blockIdx.x) * kHeadSize + place] =
                join<kVector, kStride>(inbox_.parts[head] + place, inbox_.parts[head] + kHeadSize, gridDim.x);
        }
    }

private:
    const SplitLaunch & args_;
    Inbox & inbox_;
    int first_head_;
    uint32_t place_, barrier_ = 0;
};

// Launches `kernel`, and if its blocks cannot form clusters, one more that joins their parts.
void launch_splits(const Queue & queue, void (*kernel)(SplitLaunch), int threads, size_t shared_bytes,
                   const LoneQueryArgs & args, int group_heads);

} // namespace flashrt::one_token
