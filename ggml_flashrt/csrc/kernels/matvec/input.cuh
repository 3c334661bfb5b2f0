// A block's own copy of the input row: normed and quantized in shared memory, as stock's kernels would leave it.
#pragma once

#include <cuda_fp16.h>

#include "kernels/matvec/matvec.h"
#include "kernels/rows/stock_math.cuh"

namespace flashrt::one_token {

// Quantizes values 4 * quad to 4 * quad + 3. The whole warp calls it, on consecutive quads.
__device__ __forceinline__ void quantize_quad(float4 v, int quad, bool valid, Q8Block * blocks) {
    const float amax = lane_max<8>(largest_magnitude(v));
    const float step = amax * (1.0f / 127.0f);
    const float inverse = amax == 0.0f ? 0.0f : reciprocal(step);
    const auto round = [&](float x) { return uint32_t(int(roundf(x * inverse))); };
    const uint32_t mine = permute(permute(round(v.x), round(v.y), 0x40), permute(round(v.z), round(v.w), 0x40), 0x5410);
    // A weight byte holds values j and j + 8, so interleave with the lane that has the other half of the group.
    const uint32_t other = __shfl_xor_sync(kAllLanes, mine, 2);
    if (valid) {
        Q8Block & block = blocks[quad / 16];
        block.quants[(quad & 12) + (quad & 1) * 2 + (quad >> 1 & 1)] = permute(mine, other, quad & 2 ? 0x3726 : 0x5140);
        if (quad % 8 == 0) {
            // 128 undoes the factors that block_dot leaves out of the weights' scales.
            block.scales[quad / 8 % 2] = __half2float(__float2half(step)) * 128.0f;
        }
    }
}

// Calls visit(value, quad, valid) on a row of floats, with whole warps. Every thread calls `meanwhile` once, while
// its first loads are in flight.
template <typename Visit, typename Meanwhile>
__device__ __forceinline__ void for_each_quad(const float * x, int quads, Visit visit, Meanwhile meanwhile) {
    const auto load = [&](int quad) { return quad < quads ? reinterpret_cast<const float4 *>(x)[quad] : float4{}; };
    float4 value = load(threadIdx.x), next = load(threadIdx.x + kThreads);
    meanwhile();
#pragma unroll 2
    for (int first = 32 * warp_index(); first < quads; first += kThreads) {
        const int quad = first + threadIdx.x % 32;
        const float4 ahead = load(quad + 2 * kThreads);
        visit(value, quad, quad < quads);
        value = next;
        next = ahead;
    }
}

template <typename Visit>
__device__ __forceinline__ void for_each_quad(const float * x, int quads, Visit visit) {
    for_each_quad(x, quads, visit, [] {});
}

class SharedInput {
public:
    __device__ SharedInput(const Input & input, char * shared)
        : input_(input), blocks_(reinterpret_cast<Q8Block *>(shared)),
          warp_squares_(reinterpret_cast<float *>(shared + input.quantized_bytes())),
          row_(reinterpret_cast<float4 *>(warp_squares_ + 32)) {}

    __device__ const Q8Block * blocks() const { return blocks_; }

    // Holds the norm's weight. Each thread reads only the quads it wrote, and may replace them when it has.
    __device__ float4 * row() const { return row_; }

    // May precede the PDL wait.
    __device__ void fetch_norm_weight() const {
        if (input_.norm.weight) {
            for_each_quad(input_.norm.weight, input_.width / 4, [&](float4 weight, int quad, bool valid) {
                if (valid) {
                    row_[quad] = weight;
                }
            });
        }
    }

    // Like for_each_quad, on the normed row. All of the input has been read before the first visit.
    template <typename Visit>
    __device__ __forceinline__ void for_each_normed(Visit visit) const {
        if (input_.width <= 4 * kThreads) {
            normalize<1>(visit);
        } else {
            normalize<kMaxNormWidth / (4 * kThreads)>(visit);
        }
    }

    // The caller synchronizes the block before it reads blocks().
    __device__ __forceinline__ void load(int offset = 0) const {
        const auto quantize = [&](float4 v, int quad, bool valid) { quantize_quad(v, quad, valid, blocks_); };
        if (input_.quantized) {
            for (int i = threadIdx.x; i < int(input_.quantized_bytes() / 16); i += kThreads) {
                reinterpret_cast<uint4 *>(blocks_)[i] = reinterpret_cast<const uint4 *>(input_.quantized)[i];
            }
        } else if (input_.norm.weight) {
            for_each_normed(quantize);
        } else {
            for_each_quad(input_.x + offset, input_.width / 4, quantize);
        }
    }

private:
    // Stock gives each of up to 1,024 threads every 1,024th quad, so each of ours stands for two of them.
    template <int kQuads, typename Visit>
    __device__ __forceinline__ void normalize(Visit visit) const {
        constexpr int kRoles = kQuads == 1 ? 1 : 2;
        const int quads = input_.width / 4;
        const int warp = warp_index();
        float4 values[kQuads];
        float squares[kRoles] = {};
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            const int quad = threadIdx.x + i * kThreads;
            values[i] = quad < quads ? reinterpret_cast<const float4 *>(input_.x)[quad] : float4{};
            squares[i % kRoles] += sum_of_squares(values[i]);
        }
#pragma unroll
        for (int role = 0; role < kRoles; ++role) {
            const float sum = lane_sum(squares[role]);
            if (threadIdx.x % 32 == 0) {
                warp_squares_[role * kWarps + warp] = sum;
            }
        }
        __syncthreads();
        const float total = kRoles == 1 ? tree_sum<kWarps>(warp_squares_) : lane_sum(warp_squares_[threadIdx.x % 32]);
        const float factor = rms_factor(total, input_.width, input_.norm.eps);
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            const int quad = threadIdx.x + i * kThreads;
            if (32 * warp + i * kThreads < quads) {
                visit(quad < quads ? values[i] * factor * row_[quad] : float4{}, quad, quad < quads);
            }
        }
    }

    const Input & input_;
    Q8Block * blocks_;
    float * warp_squares_;
    float4 * row_;
};

} // namespace flashrt::one_token
