// The steps that the recurrent kernels share.
#pragma once

#include "kernels/recurrent/recurrent.h"
#include "kernels/rows/norm.cuh"

namespace flashrt::recurrent {

constexpr float kInverseRootOfSize = 1.0f / 11.3137083f;

// A lane holds every eighth value of a key, as in stock. They are stored so that it loads four at once.
constexpr int key_place(int index) {
    return index / 32 * 32 + index % 8 * 4 + index / 8 % 4;
}

// Whether a sequence starts from a row that it does not write itself.
__device__ __forceinline__ bool has_moved(const MixerArgs & args, int sequence, const float * source) {
    bool own = false;
    for (int n = 0; n < args.snapshots; ++n) {
        own |= source == args.state.out + size_t(sequence) * args.state.width + n * args.state.snapshot_stride;
    }
    return !own;
}

// The state that a sequence starts from.
__device__ __forceinline__ const float * first_state(const MixerArgs & args, int sequence) {
    const float * source = args.state.cache + size_t(__ldcg(args.sources + sequence)) * args.state.width;
    return args.moved && has_moved(args, sequence, source) ? args.moved + size_t(sequence) * args.state.width : source;
}

// One channel of the convolution. What may be read ahead of the PDL wait passes L1.
class Channel {
public:
    Channel() = default;

    __device__ __forceinline__ Channel(const MixerArgs & args, int sequence, int channel)
        : taps_(reinterpret_cast<const float4 *>(args.taps)[channel]),
          bias_(args.tap_bias ? args.tap_bias[channel] : 0.0f), sequence_(sequence), channel_(channel) {}

    __device__ int index() const { return channel_; }

    __device__ __forceinline__ void recall(const MixerArgs & args) {
        const float * row = args.gathered ? args.gathered + size_t(sequence_) * args.history.width
                                          : args.history.cache + size_t(__ldcg(args.sources)) * args.history.width;
#pragma unroll
        for (int i = 0; i < kTaps - 1; ++i) {
            past_[i] = __ldcg(row + (kTaps - 1) * channel_ + i);
            keep_here(past_[i]);
        }
    }

    __device__ __forceinline__ float input(const MixerArgs & args, int step) const {
        const Slab & mixed = args.inputs[RecurrentPlan::mixed];
        return mixed.data[size_t(sequence_ * args.steps() + step) * mixed.stride + channel_];
    }

    __device__ __forceinline__ void shift(float x) { past_[0] = past_[1], past_[1] = past_[2], past_[2] = x; }

    __device__ __forceinline__ float convolve(float x) {
        const float sum =
            fmaf(x, taps_.w, fmaf(past_[2], taps_.z, fmaf(past_[1], taps_.y, fmaf(past_[0], taps_.x, 0.0f)))) + bias_;
        shift(x);
        return sum * sigmoid(sum);
    }

    // Writes the history after this step, if the host keeps it.
    __device__ __forceinline__ void remember(const MixerArgs & args, int step) const {
        if (const int back = args.steps() - 1 - step; back < args.snapshots) {
            float * to =
                args.history.out + size_t(sequence_) * args.history.width + back * args.history.snapshot_stride;
#pragma unroll
            for (int i = 0; i < kTaps - 1; ++i) {
                to[(kTaps - 1) * channel_ + i] = past_[i];
            }
        }
    }

private:
    float4 taps_;
    float bias_, past_[kTaps - 1];
    int sequence_, channel_;
};

// A warp gives a key or a query of the delta net its length.
__device__ __forceinline__ void make_unit(const MixerArgs & args, float * key) {
    float * const own = key + key_place(threadIdx.x % 32 * 4);
    float4 x{own[0], own[4], own[8], own[12]};
    float squares[] = {sum_of_squares(x)};
    x = x * warp_norm_factor(squares, kKeySize, args.unit_eps) * args.unit_scale;
    own[0] = x.x, own[4] = x.y, own[8] = x.z, own[12] = x.w;
}

// By how much one head's state decays at a token, and how strongly it learns.
template <RecurrentPlan::Kind kKind>
class Gates {
public:
    Gates() = default;

    __device__ __forceinline__ Gates(const MixerArgs & args, int head)
        : bias_(args.rate_bias[head]), decay_(args.decay[head]), head_(head) {}

    __device__ __forceinline__ void load(const MixerArgs & args, size_t token) {
        const Slab &rates = args.inputs[RecurrentPlan::rate], &strengths = args.inputs[RecurrentPlan::strength];
        rate_ = rates.data[token * rates.stride + head_];
        strength_ = kKind == RecurrentPlan::mamba ? 0.0f : strengths.data[token * strengths.stride + head_];
    }

    __device__ __forceinline__ void store(float * gates) const {
        const float x = rate_ + bias_, step = x > 20.0f ? x : log1pf(__expf(x));
        gates[0] = __expf(step * decay_);
        gates[1] = kKind == RecurrentPlan::mamba ? step : sigmoid(strength_);
    }

private:
    float bias_, decay_, rate_, strength_;
    int head_;
};

// Two neighbouring columns of the state, of which a thread holds an eighth.
template <RecurrentPlan::Kind kKind>
class Columns {
public:
    static __device__ __forceinline__ int first_in_block() { return threadIdx.x / 8 * 2; }

    Columns() = default;

    __device__ __forceinline__ Columns(const MixerArgs & args, int sequence, int column)
        : skip_(kKind == RecurrentPlan::mamba ? args.skip[column / args.head_size] : 0.0f) {
        const int first = column * kKeySize + threadIdx.x % 8;
        const float * source = first_state(args, sequence);
        out_ = args.state.out + size_t(sequence) * args.state.width + first;
#pragma unroll
        for (int i = 0; i < 2 * kHeld; ++i) {
            state_[i / kHeld][i % kHeld] = __ldcs(source + first + 8 * i);
        }
    }

    // Takes in one token, and returns what its query reads.
    __device__ __forceinline__ float2 step(const float * queries, const float * keys, float2 values, float2 gates) {
        float key[kHeld], query[kHeld], read[2];
        unpack(keys, key);
        unpack(queries, query);
#pragma unroll
        for (int c = 0; c < 2; ++c) {
            const float value = c ? values.y : values.x;
            float(&state)[kHeld] = state_[c];
            if constexpr (kKind == RecurrentPlan::mamba) {
                // Stock's warp holds a column, so a thread stands for four of its lanes.
                float sums[4] = {};
#pragma unroll
                for (int i = 0; i < kHeld; ++i) {
                    state[i] = fmaf(value * gates.y, key[i], gates.x * state[i]);
                    sums[i % 4] = fmaf(state[i], query[i], sums[i % 4]);
                }
                read[c] = lane_sum<8>(tree_sum<4>(sums)) + value * skip_;
            } else {
                const float change = fmaf(dot(state, key), -gates.x, value) * gates.y;
#pragma unroll
                for (int i = 0; i < kHeld; ++i) {
                    state[i] = fmaf(gates.x, state[i], key[i] * change);
                }
                read[c] = dot(state, query) * kInverseRootOfSize;
            }
        }
        return {read[0], read[1]};
    }

    // Writes the state after this step, if the host keeps it.
    __device__ __forceinline__ void remember(const MixerArgs & args, int step) const {
        if (const int back = args.steps() - 1 - step; back < args.snapshots) {
#pragma unroll
            for (int i = 0; i < 2 * kHeld; ++i) {
                __stcs(out_ + back * args.state.snapshot_stride + 8 * i, state_[i / kHeld][i % kHeld]);
            }
        }
    }

private:
    static constexpr int kHeld = kKeySize / 8;

    static __device__ __forceinline__ void unpack(const float * stored, float (&held)[kHeld]) {
#pragma unroll
        for (int i = 0; i < kHeld; i += 4) {
            const float4 four = reinterpret_cast<const float4 *>(stored)[2 * i + threadIdx.x % 8];
            held[i] = four.x, held[i + 1] = four.y, held[i + 2] = four.z, held[i + 3] = four.w;
        }
    }

    static __device__ __forceinline__ float dot(const float (&state)[kHeld], const float (&key)[kHeld]) {
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
            sum = fmaf(state[i], key[i], sum);
        }
        return lane_sum<8>(sum);
    }

    float state_[2][kHeld], skip_;
    float * out_;
};

} // namespace flashrt::recurrent
