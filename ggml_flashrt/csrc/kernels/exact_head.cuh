// A warp norms and turns one head, with stock's bits. A lane holds values lane, lane + 32, and so on.
#pragma once

#include <cuda_fp16.h>

#include "kernels/stock_math.cuh"

namespace flashrt {

template <int kPerLane>
class ExactHead {
public:
    using Values = float[kPerLane];

    // Reads only model weights.
    __device__ __forceinline__ explicit ExactHead(const HeadOps & ops) : ops_(ops) {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            weights_[j] = ops.norm.weight && place(j) < ops.head_size ? ops.norm.weight[place(j)] : 0.0f;
        }
    }

    // Reads the token's position and its row in the cache, past L1, so this may precede a PDL wait.
    __device__ __forceinline__ void aim(int token) {
        const Rope & rope = ops_.rope;
        cache_row_ = ops_.cache_rows ? __ldcg(ops_.cache_rows + token) : 0;
        const int position = rope.positions ? __ldcg(rope.positions + token) : 0;
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            turns_[j] = place(j) < rope.dims ? rope_rotation(rope, position, pair(j)) : float2{};
        }
    }

    // `exchange` is the warp's own room for a head.
    __device__ __forceinline__ void finish(const float * in, float * exchange, Values & x) const {
        Values squares;
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            x[j] = place(j) < ops_.head_size ? in[place(j)] : 0.0f;
            const bool by_quads = ops_.norm.weight && !ops_.fused && 4 * place(j) < ops_.head_size;
            squares[j] = by_quads ? sum_of_squares(reinterpret_cast<const float4 *>(in)[place(j)]) : 0.0f;
        }
        if (ops_.norm.weight) {
#pragma unroll
            for (int j = 0; j < kPerLane; ++j) {
                squares[j] = lane_sum(ops_.fused ? x[j] * x[j] : squares[j]);
            }
            const float factor = rms_factor(tree_sum<kPerLane>(squares), ops_.head_size, ops_.norm.eps);
#pragma unroll
            for (int j = 0; j < kPerLane; ++j) {
                x[j] = x[j] * factor * weights_[j];
            }
        }
        if (ops_.rope.positions) {
            turn(exchange, x);
        }
    }

    // `column` is where the head starts in its row, and `row_start` where that row starts if it goes to no cache.
    __device__ __forceinline__ void store(size_t row_start, int column, const Values & x) const {
        half * const cache = reinterpret_cast<half *>(static_cast<char *>(ops_.out) + cache_row_ * ops_.cache_row_bytes);
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            if (place(j) < ops_.head_size && ops_.cache_rows) {
                cache[column + place(j)] = __float2half(x[j]);
            } else if (place(j) < ops_.head_size) {
                static_cast<float *>(ops_.out)[row_start + column + place(j)] = x[j];
            }
        }
    }

    static __device__ __forceinline__ int place(int j) { return threadIdx.x % 32 + 32 * j; }

private:
    __device__ __forceinline__ int pair(int j) const {
        const int half = ops_.rope.dims / 2;
        return !ops_.rope.neox ? place(j) / 2 : place(j) < half ? place(j) : place(j) - half;
    }

    __device__ __forceinline__ void turn(float * exchange, Values & x) const {
        const Rope & rope = ops_.rope;
        __syncwarp();
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            exchange[place(j)] = x[j];
        }
        __syncwarp();
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
            if (place(j) < rope.dims) {
                const int first = rope.neox ? pair(j) : 2 * pair(j);
                const float x0 = exchange[first], x1 = exchange[first + (rope.neox ? rope.dims / 2 : 1)];
                const float2 turn = turns_[j];
                x[j] = place(j) == first ? fmaf(x0, turn.x, -(x1 * turn.y))
                       : ops_.fused      ? fmaf(x1, turn.x, x0 * turn.y)
                                         : fmaf(x0, turn.y, x1 * turn.x);
            }
        }
    }

    const HeadOps & ops_;
    Values weights_;
    float2 turns_[kPerLane];
    int64_t cache_row_;
};

} // namespace flashrt
