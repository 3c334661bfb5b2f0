// How the splits of a lone query become its output.
#pragma once

#include "kernels/attention/lone_query.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/transfer.cuh"

namespace flashrt::attention {

// Joins one value of a head's parts, which lie kStride floats apart, in the order of the form's own kernel. A whole
// warp calls this for one head. Each lane finds the factors of one part in 32, so that only the sums form a chain.
template <bool kVector, int kStride>
__device__ __forceinline__ float join(const float * values, const float * stats, int count) {
    using State = Softmax<kVector ? Rounding::stock_vector : Rounding::stock_mma>;
    constexpr int kTogether = 8;
    const int lane = threadIdx.x % 32;
    const auto stats_of = [&](int part) {
        return part < count ? *reinterpret_cast<const float2 *>(stats + part * kStride) : float2{kNoScore, 0.0f};
    };
    float top = kNoScore, value = 0.0f, total = 0.0f;
    if constexpr (kVector) {
#pragma unroll 1
        for (int part = lane; part < count; part += 32) {
            top = fmaxf(top, stats_of(part).x);
        }
        top = warp_max(top);
    }
#pragma unroll 1
    for (int first = 0; first < count; first += 32) {
        const float2 own = stats_of(first + lane);
        float own_kept = 1.0f, own_gain = State::fade(own.x - top);
        if constexpr (!kVector) {
            float so_far = fmaxf(top, own.x);
#pragma unroll
            for (int step = 1; step < 32; step *= 2) {
                so_far = fmaxf(so_far, __shfl_up_sync(kAllLanes, so_far, step));
            }
            const float before = __shfl_up_sync(kAllLanes, so_far, 1);
            own_kept = State::fade((lane ? before : top) - so_far);
            own_gain = State::fade(own.x - so_far);
            top = __shfl_sync(kAllLanes, so_far, 31);
        }
#pragma unroll 1
        for (int start = first; start < min(first + 32, count); start += kTogether) {
#pragma unroll
            for (int i = 0; i < kTogether; ++i) {
                const int part = start + i;
                const float stored = values[min(part, count - 1) * kStride];
                const float its_value = part < count ? stored : -0.0f; // which changes no bit
                const typename State::Blend blend{kVector ? 1.0f : __shfl_sync(kAllLanes, own_kept, part),
                                                  __shfl_sync(kAllLanes, own_gain, part)};
                value = blend(value, its_value);
                total = blend(total, __shfl_sync(kAllLanes, own.y, part));
            }
        }
    }
    return value * reciprocal(total);
}

// One warp of each block calls this, and asks for its share of the pieces.
__device__ __forceinline__ void read_ahead(const ReadAhead & ahead) {
    const int blocks = gridDim.x * gridDim.y * gridDim.z, lane = threadIdx.x % 32;
    const int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    for (int piece = block + lane / 2 * blocks; piece < ahead.pieces; piece += 16 * blocks) {
        prefetch((lane % 2 ? ahead.v : ahead.k) + piece * ReadAhead::kPieceBytes, ReadAhead::kPieceBytes);
    }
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
    static __device__ __forceinline__ void open(const LoneQueryArgs & args, const HeadGroup & group, Inbox & inbox) {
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
    __device__ __forceinline__ Parts(const LoneQueryArgs & args, const HeadGroup & group, Inbox & inbox, uint32_t head)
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
        if (args_.clustered && threadIdx.x >= blockDim.x - 32) {
            read_ahead(args_.ahead); // any sooner, it would hold up the next kernel's weights
        }
        for (int item = threadIdx.x; args_.clustered && item < inbox_.heads * kHeadSize; item += blockDim.x) {
            const int head = item / kHeadSize * gridDim.x, place = item % kHeadSize;
            inbox_.landed.wait();
            args_.out[(first_head_ + head + blockIdx.x) * kHeadSize + place] =
                join<kVector, kStride>(inbox_.parts[head] + place, inbox_.parts[head] + kHeadSize, gridDim.x);
        }
    }

private:
    const LoneQueryArgs & args_;
    Inbox & inbox_;
    int first_head_;
    uint32_t place_, barrier_ = 0;
};

} // namespace flashrt::attention
