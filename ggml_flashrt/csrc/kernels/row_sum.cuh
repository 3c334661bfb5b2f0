// One row's dot product, summed in stock's order by 8 or 16 lanes.
//
// Stock's thread t of 128 sums the 32-value chunks t, t + 128, ...; its four warps add up lane by lane; a butterfly
// ends. Here a lane takes whole blocks, so it stands for two neighbouring threads, and plays the four warps in turn.
#pragma once

#include "kernels/nvfp4.cuh"
#include "kernels/one_token.h"
#include "kernels/stock_math.cuh"

namespace flashrt::one_token {

// Visits a row's segments warp by warp: 0, 4, 8, ..., then 1, 5, ...
struct SegmentOrder {
    int segment = 0;

    __device__ bool ends_warp(int segments) const { return segment + 4 >= segments; }

    // False, and back at the start, after the last one.
    __device__ bool advance(int segments) {
        if (!ends_warp(segments)) {
            segment += 4;
            return true;
        }
        segment = segment % 4 + 1;
        segment = segment < min(segments, 4) ? segment : 0;
        return segment != 0;
    }
};

class RowSum {
public:
    __device__ __forceinline__ void add(const void * weight_block, const Q8Block & input) {
        const uint32_t * words = static_cast<const uint32_t *>(weight_block);
        const int4 * quants = reinterpret_cast<const int4 *>(input.quants);
        const float4 scales = decode_scales(words[0]);
        const float2 steps = *reinterpret_cast<const float2 *>(input.scales);
        const auto dot = [&](int g) { return float(group_dot(words[1 + 2 * g], words[2 + 2 * g], quants[g])); };
        warp_.x += fmaf(scales.y * steps.x, dot(1), scales.x * steps.x * dot(0));
        warp_.y += fmaf(scales.w * steps.y, dot(3), scales.z * steps.y * dot(2));
    }

    __device__ __forceinline__ void end_warp() {
        total_.x += warp_.x;
        total_.y += warp_.y;
        warp_ = {};
    }

    // The whole warp calls it. Eight lanes do for rows of at most eight blocks.
    template <int kLanes>
    __device__ __forceinline__ float finish() const {
        return lane_sum<kLanes>(total_.x) + lane_sum<kLanes>(total_.y);
    }

private:
    float2 warp_ = {};
    float2 total_ = {};
};

} // namespace flashrt::one_token
