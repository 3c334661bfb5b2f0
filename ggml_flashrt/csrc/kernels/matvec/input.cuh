// Norms and quantizes the input row, as stock's kernels would leave it.
#pragma once

#include "kernels/matvec/input.h"
#include "kernels/rows/norm.cuh"

namespace flashrt::one_token {

// Values 4 * index to 4 * index + 3 of a row. The whole warp makes these, for consecutive quads, and stores them.
class Quad {
public:
    __device__ __forceinline__ Quad(float4 values, int index, bool valid)
        : values_(values), index_(index), valid_(valid) {
        const float amax = lane_max<8>(largest_magnitude(values));
        step_ = amax * (1.0f / 127.0f);
        const float inverse = amax == 0.0f ? 0.0f : reciprocal(step_);
        const auto round = [&](float x) { return uint32_t(int(roundf(x * inverse))); };
        quants_ = permute(permute(round(values.x), round(values.y), 0x40),
                          permute(round(values.z), round(values.w), 0x40), 0x5410);
    }

    // `blocks` is where quad 0 would go. The form may differ from block to block.
    __device__ __forceinline__ void store(char * blocks, InputForm form) const {
        const int apart = form == InputForm::quants_by_8 ? 2 : form == InputForm::quants_by_16 ? 4 : 0; // in quads
        const uint32_t other = __shfl_xor_sync(kAllLanes, quants_, apart);
        const int quad = index_ & 15;
        if (valid_ && form == InputForm::floats) {
            auto & block = reinterpret_cast<formats::FloatBlock *>(blocks)[index_ >> 4];
            *reinterpret_cast<float4 *>(block.quads[quad % 2][quad / 2]) = values_;
        } else if (valid_) {
            auto & block = reinterpret_cast<formats::QuantBlock *>(blocks)[index_ >> 4];
            const bool second = quad & apart;
            const int word = apart ? (quad & -2 * apart) + 2 * (quad & (apart - 1)) + second : quad;
            block.quants[word] = permute(quants_, other, !apart ? 0x3210 : second ? 0x3726 : 0x5140);
            if (quad % 8 == 0) {
                block.scales[quad / 8] = __half2float(__float2half(step_));
            }
        }
    }

    template <typename Formats = formats::All>
    __device__ __forceinline__ void store(char * base, const InputLayout & layout) const {
        if constexpr (Formats::kOneInput) {
            store(base, Formats::kInput);
        } else {
#pragma unroll 1
            for (int i = 0; i < layout.count; ++i) {
                store(base + layout.copies[i].offset, layout.copies[i].form);
            }
        }
    }

private:
    float4 values_;
    int index_;
    bool valid_;
    float step_;
    uint32_t quants_;
};

// Calls visit(value, quad, valid) on a row of floats, with whole warps. Every thread calls `meanwhile` once, while its
// first loads are in flight.
template <typename Visit, typename Meanwhile>
__device__ __forceinline__ void for_each_quad(const float * x, int quads, Visit visit, Meanwhile meanwhile) {
    const auto load = [&](int quad) { return quad < quads ? reinterpret_cast<const float4 *>(x)[quad] : float4{}; };
    float4 value = load(threadIdx.x), next = load(threadIdx.x + kThreads), later = load(threadIdx.x + 2 * kThreads);
    meanwhile();
#pragma unroll 1
    for (int first = 32 * warp_index(); first < quads; first += kThreads) {
        const int quad = first + threadIdx.x % 32;
        const float4 ahead = load(quad + 3 * kThreads);
        visit(value, quad, quad < quads);
        value = next;
        next = later;
        later = ahead;
    }
}

template <typename Visit>
__device__ __forceinline__ void for_each_quad(const float * x, int quads, Visit visit) {
    for_each_quad(x, quads, visit, [] {});
}

// Stock gives each of up to 1,024 threads every 1,024th quad, so each of ours stands for two of them.
template <int kQuads, typename Visit>
__device__ __forceinline__ void normalize(const Input & input, float * warp_squares, Visit visit) {
    const int quads = input.width / 4, warp = warp_index();
    float4 weights[kQuads], values[kQuads];
    const auto load = [&](const float * row, float4(&to)[kQuads]) {
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            const int quad = threadIdx.x + i * kThreads;
            to[i] = quad < quads ? reinterpret_cast<const float4 *>(row)[quad] : float4{};
        }
    };
    load(input.norm.weight, weights);
    pdl_wait();
    load(input.x, values);
    const float factor = block_norm_factor < kThreads,
                kQuads == 1 ? 1 : 2 > (values, warp_squares, input.width, input.norm.eps);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
        const int quad = threadIdx.x + i * kThreads;
        if (32 * warp + i * kThreads < quads) {
            visit(values[i] * factor, weights[i], quad, quad < quads);
        }
    }
}

// Waits for the kernel before, and calls visit(value, weight, quad, valid) with whole warps, for the normed row before
// its weight. All of the row has been read before the first visit.
template <typename Visit>
__device__ __forceinline__ void for_each_normed(const Input & input, float * warp_squares, Visit visit) {
    if (input.width <= 4 * kThreads) {
        normalize<1>(input, warp_squares, visit);
    } else {
        normalize<kMaxNormWidth / (4 * kThreads)>(input, warp_squares, visit);
    }
}

// Waits for the kernel before, and fills `to` by the input's layout. The last warp has no part in copying a prepared
// row, and need not call this then.
template <typename Formats>
__device__ __forceinline__ void load_without_norm(const Input & input, char * to, int offset = 0) {
    pdl_wait();
    if (input.prepared) {
#pragma unroll 1
        for (int i = threadIdx.x; threadIdx.x < kThreads - 32 && i < input.layout.bytes / 16; i += kThreads - 32) {
            reinterpret_cast<uint4 *>(to)[i] = reinterpret_cast<const uint4 *>(input.prepared)[i];
        }
    } else {
        for_each_quad(input.x + offset, input.width / 4, [&](float4 value, int quad, bool valid) {
            Quad(value, quad, valid).store<Formats>(to, input.layout);
        });
    }
}

// The same for any input.
template <typename Formats = formats::All>
__device__ __forceinline__ void load_input(const Input & input, char * to, float * warp_squares, int offset = 0) {
    if (input.prepared || !input.norm.weight) {
        return load_without_norm<Formats>(input, to, offset);
    }
    for_each_normed(input, warp_squares, [&](float4 value, float4 weight, int quad, bool valid) {
        value = value * weight;
        Quad(value, quad, valid).store<Formats>(to, input.layout);
        if (input.normed && blockIdx.x == 0 && valid) {
            reinterpret_cast<float4 *>(input.normed)[quad] = value;
        }
    });
}

} // namespace flashrt::one_token
