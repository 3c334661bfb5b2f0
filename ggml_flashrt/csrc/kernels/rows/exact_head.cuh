// A warp norms, turns and stores one head, with stock's bits. A lane holds values lane, lane + 32, and so on.
//
// It comes in steps, so that a kernel can take all but the last ahead of its PDL wait.
#pragma once

#include "kernels/attention/cache_types.cuh"
#include "kernels/rows/norm.cuh"

namespace flashrt {

// `kPlain` promises HeadOps::is_plain.
template <int kPerLane, bool kPlain>
class ExactHead {
public:
    using Values = float[kPerLane];

    // Reads only model weights.
    __device__ __forceinline__ explicit ExactHead(const HeadOps & ops)
        : ops_(ops), size_(ops.head_size), dims_(ops.rope.dims), eps_(ops.norm.eps),
          normed_(ops.norm.weight || (!kPlain && ops.bare_norm)), fused_(ops.fused), cached_(ops.cache_rows) {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            const int i = place(j), half = dims_ / 2;
            partners_[j] = i >= dims_ ? i : !ops.rope.neox ? i ^ 1 : i < half ? i + half : i - half;
            const bool weighed = ops.norm.weight && i < size_;
            weights_[j] = {weighed ? ops.norm.weight[i] : 1.0f, weighed ? ops.norm.weight[partners_[j]] : 1.0f};
        }
    }

    // Asks for the token's position and its row in the cache, past L1.
    __device__ __forceinline__ void locate(int token) {
        row_ = cached_ ? __ldcg(ops_.cache_rows + token) : token;
#pragma unroll
        for (int axis = 0; axis < kAxes; ++axis) {
            positions_[axis] = dims_ ? __ldcg(ops_.rope.positions + token + axis * ops_.rope.tokens) : 0;
        }
    }

    // Finds the angles, and where the token's row of `width` values goes.
    __device__ __forceinline__ void aim(int width) {
        out_ = static_cast<char *>(ops_.out) + row_ * (cached_ ? ops_.cache_row_bytes : width * sizeof(float));
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            const int first = min(min(place(j), partners_[j]), dims_ - 1);
            const int pair = ops_.rope.neox ? min(first, dims_ / 2 - 1) : first / 2;
            if (constexpr int kHalf = kPerLane / 2; !kPlain && j >= kHalf && ops_.rope.neox && dims_ == 32 * kPerLane) {
                turns_[j] = {turns_[j % kHalf].x, -turns_[j % kHalf].y}; // the lane holds both values of a pair
            } else {
                turns_[j] =
                    (kPlain ? 0 : 32 * j) < dims_ ? rope_rotation(ops_.rope, position_of(pair), pair) : float2{};
                turns_[j].y = place(j) < partners_[j] ? -turns_[j].y : turns_[j].y;
            }
            keep_here(turns_[j].x);
            keep_here(turns_[j].y);
        }
    }

    __device__ __forceinline__ void finish(const float * in, Values & x) const {
        Values others;
        float squares[kParts];
        float4 quads[kPerLane / 4 + 1];
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            x[j] = place(j) < size_ ? in[place(j)] : 0.0f;
            others[j] = place(j) < size_ ? in[partners_[j]] : 0.0f;
            if (4 * j < kPerLane) {
                quads[j] = normed_ && 4 * place(j) < size_ ? reinterpret_cast<const float4 *>(in)[place(j)] : float4{};
            }
        }
        // With RoPE fused, stock's 256 threads take the values in turn.
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            squares[j % kParts] = !fused_      ? 4 * (j % kParts) < kPerLane ? sum_of_squares(quads[j % kParts]) : 0.0f
                                  : j < kParts ? x[j] * x[j]
                                               : fmaf(x[j], x[j], squares[j % kParts]);
        }
        const float found = warp_norm_factor(squares, size_, eps_), factor = normed_ ? found : 1.0f;
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            const float own = normed_ ? x[j] * factor * weights_[j].x : x[j],
                        other = others[j] * factor * weights_[j].y;
            const float turned = fused_ || place(j) < partners_[j] ? fmaf(own, turns_[j].x, other * turns_[j].y)
                                                                   : fmaf(other, turns_[j].y, own * turns_[j].x);
            x[j] = place(j) < dims_ ? turned : own;
        }
        if (!kPlain && ops_.rotation) {
            rotate(x);
        }
    }

    // `column` is where the head starts in its row.
    __device__ __forceinline__ void store(int column, const Values & x) const { store(out_, column, x); }

    __device__ __forceinline__ void store(void * row, int column, const Values & x) const {
        if (!kPlain && cached_ && ops_.cache_type != GGML_TYPE_F16) {
            return encode<kPerLane>(ops_.cache_type, row, column, size_, x);
        }
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            if (place(j) < size_) {
                store_plain_value(cached_, row, column + place(j), x[j]);
            }
        }
    }

    __device__ __forceinline__ int input_stride() const { return size_ + (kPlain ? 0 : ops_.gap); }

    static __device__ __forceinline__ int place(int j) { return threadIdx.x % 32 + 32 * j; }

private:
    static constexpr int kAxes = kPlain ? 1 : 4, kParts = kPerLane < 8 ? kPerLane : 8;

    __device__ __forceinline__ int position_of(int pair) const {
        const int axis = !kPlain && ops_.rope.tokens ? ops_.rope.axis_of(pair) : 0;
        int position = positions_[0];
#pragma unroll
        for (int i = 1; i < kAxes; ++i) {
            position = axis == i ? positions_[i] : position;
        }
        return position;
    }

    __device__ __forceinline__ void rotate(Values & x) const {
#pragma unroll
        for (float & value : x) {
            value *= ops_.rotation_factor;
        }
#pragma unroll 1
        for (int apart = 1; apart < 32; apart *= 2) {
#pragma unroll
            for (float & value : x) {
                value = rotate_lanes(value, apart);
            }
        }
#pragma unroll
        for (int apart = 1; apart < kPerLane; apart *= 2) {
#pragma unroll
            for (int j = 0; j < kPerLane; ++j) {
                if (!(j & apart) && 32 * apart < ops_.rotation) {
                    const float first = x[j], second = x[j | apart];
                    x[j] = first + second;
                    x[j | apart] = first - second;
                }
            }
        }
    }

    const HeadOps & ops_;
    int size_, dims_;
    float eps_;
    bool normed_, fused_, cached_;
    int partners_[kPerLane]; // the other value of each one's pair
    float2 weights_[kPerLane], turns_[kPerLane];
    int64_t row_;
    int positions_[kAxes];
    char * out_;
};

} // namespace flashrt
