// A warp norms and turns one head, with stock's bits. A lane holds values lane, lane + 32, and so on.
//
// It comes in steps, so that a kernel can take all but the last ahead of its PDL wait.
#pragma once

#include "kernels/attention/cache.h"
#include "kernels/rows/norm.cuh"

namespace flashrt {

template <int kPerLane>
class ExactHead {
public:
    using Values = float[kPerLane];

    // Reads only model weights.
    __device__ __forceinline__ explicit ExactHead(const HeadOps & ops)
        : ops_(ops), size_(ops.head_size), dims_(ops.rope.dims), eps_(ops.norm.eps), normed_(ops.norm.weight),
          fused_(ops.fused), cached_(ops.cache_rows) {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            const int i = place(j), half = dims_ / 2;
            partners_[j] = i >= dims_ ? i : !ops.rope.neox ? i ^ 1 : i < half ? i + half : i - half;
            const bool weighed = normed_ && i < size_;
            weights_[j] = {weighed ? ops.norm.weight[i] : 1.0f, weighed ? ops.norm.weight[partners_[j]] : 1.0f};
        }
    }

    // Asks for the token's position and its row in the cache, past L1.
    __device__ __forceinline__ void locate(int token) {
        row_ = cached_ ? __ldcg(ops_.cache_rows + token) : token;
        position_ = dims_ ? __ldcg(ops_.rope.positions + token) : 0;
    }

    // Finds the angles, and where the token's row of `width` values goes.
    __device__ __forceinline__ void aim(int width) {
        out_ = static_cast<char *>(ops_.out) + row_ * (cached_ ? ops_.cache_row_bytes : width * sizeof(float));
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            const int first = min(min(place(j), partners_[j]), dims_ - 1);
            turns_[j] =
                dims_ ? rope_rotation(ops_.rope, position_, ops_.rope.neox ? min(first, dims_ / 2 - 1) : first / 2)
                      : float2{};
            turns_[j].y = place(j) < partners_[j] ? -turns_[j].y : turns_[j].y;
            keep_here(turns_[j].x);
            keep_here(turns_[j].y);
        }
    }

    __device__ __forceinline__ void finish(const float * in, Values & x) const {
        Values others, squares;
        float4 quads[kPerLane / 4 + 1];
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            x[j] = place(j) < size_ ? in[place(j)] : 0.0f;
            others[j] = place(j) < size_ ? in[partners_[j]] : 0.0f;
            if (4 * j < kPerLane) {
                quads[j] = normed_ && 4 * place(j) < size_ ? reinterpret_cast<const float4 *>(in)[place(j)] : float4{};
            }
        }
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            squares[j] = fused_ ? x[j] * x[j] : 4 * j < kPerLane ? sum_of_squares(quads[j]) : 0.0f;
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
    }

    // `column` is where the head starts in its row.
    __device__ __forceinline__ void store(int column, const Values & x) const {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            if (place(j) < size_) {
                store_head_value(cached_, ops_.cache_type, out_, column + place(j), x[j]);
            }
        }
    }

    static __device__ __forceinline__ int place(int j) { return threadIdx.x % 32 + 32 * j; }

private:
    const HeadOps & ops_;
    int size_, dims_;
    float eps_;
    bool normed_, fused_, cached_;
    int partners_[kPerLane]; // the other value of each one's pair
    float2 weights_[kPerLane], turns_[kPerLane];
    int64_t row_;
    int position_;
    char * out_;
};

} // namespace flashrt
