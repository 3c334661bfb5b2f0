// The sums of stock's threads for one row, and the order in which its kernels add them up.
#pragma once

#include "kernels/matvec/share.h"
#include "kernels/rows/stock_math.cuh"

namespace flashrt::one_token {

// A lane holds neighbouring threads. Where a turn has more than 32 such units, it holds a second one, 32 further on.
class RowSum {
public:
    // `lane` counts among those that share the row.
    template <typename F>
    __device__ __forceinline__ void add(const formats::Slice & slice, int values, int turn_units, int lane) {
        constexpr bool kFloats = F::kInput == InputForm::floats;
        const int units = values / F::kLaneValues, step = kFloats ? turn_units : 128 / F::kLaneThreads;
#pragma unroll 1
        for (int unit = lane; unit < units && lane < step; unit += step) {
            F::dot(slice, unit, sums_[0]);
            if (unit + 32 < units && lane + 32 < step) {
                F::dot(slice, unit + 32, sums_[1]);
            }
        }
    }

    // The same sums, by a whole warp. Where half of its lanes would idle at the end, each lane takes one thread.
    template <typename F>
    __device__ __forceinline__ void add_evenly(const formats::Slice & slice, int values, int turn_units, int lane,
                                               int lanes) {
        const int units = values / F::kLaneValues;
        const int rest = F::kLaneThreads == 2 && lanes == 32 && units % 32 <= 16 ? units % 32 : 0;
        add<F>(slice, values - rest * F::kLaneValues, turn_units, lane);
        if constexpr (F::kLaneThreads == 2) {
            if (rest) {
                const float own = F::term(slice, units - rest + min(lane % 16, rest - 1), lane / 16),
                            other = from(own, 16);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    // Adding -0 changes no bit. With an `if`, the compiler indexes the sums, and moves them to memory.
                    const bool adds = lane < rest && units / 32 % 2 == i;
                    sums_[i][0] += adds ? own : -0.0f;
                    sums_[i][1] += adds ? other : -0.0f;
                }
            }
        }
    }

    // The whole warp calls this, and starts anew. The first lane of each row gets its sum.
    template <typename F>
    __device__ __forceinline__ float finish(int lanes, bool half_sums) {
        float total;
        if constexpr (F::kInput == InputForm::floats) {
            total = of_floats(F::kType == GGML_TYPE_F16 && half_sums);
        } else {
            total = F::kLaneThreads == 2 ? of_pairs(lanes) : lanes == 32 ? of_four_warps() : of_quads(lanes);
        }
        *this = {};
        return total;
    }

private:
    static __device__ __forceinline__ float from(float x, int distance) {
        return __shfl_xor_sync(kAllLanes, x, distance);
    }

    // The end of a warp's butterfly, whose threads lie four to a lane.
    static __device__ __forceinline__ float butterfly(const float (&x)[4]) {
        return (lane_sum<8>(x[0]) + lane_sum<8>(x[2])) + (lane_sum<8>(x[1]) + lane_sum<8>(x[3]));
    }

    // For quants, stock's four warps add up lane by lane, in order, and a butterfly ends. Here the lower half of a
    // row's lanes finishes the even threads, and the upper half the odd ones.
    __device__ __forceinline__ float of_pairs(int lanes) const {
        const int half = lanes / 2;
        const bool upper = threadIdx.x & half;
        const auto own = [&](int i) { return upper ? sums_[i][1] : sums_[i][0]; };
        const auto other = [&](int i) { return from(upper ? sums_[i][0] : sums_[i][1], half); };
        float x = own(0) + other(0);
        if (lanes == 32) {
            const float late = other(1);
            x = upper ? x + late + own(1) : x + own(1) + late;
            x += from(x, 8);
        }
        if (lanes >= 16) {
            x += from(x, 4);
        }
        x = lane_sum<4>(x);
        return x + from(x, half);
    }

    __device__ __forceinline__ float of_quads(int lanes) const {
        float x[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            x[j] = lanes == 16 ? sums_[0][j] + from(sums_[0][j], 8) : sums_[0][j];
        }
        return butterfly(x);
    }

    // With a third of the shuffles: the lanes that hold one lane of stock's four warps each add up one thread.
    __device__ __forceinline__ float of_four_warps() const {
        const bool odd = threadIdx.x & 8, upper = threadIdx.x & 16;
        float early[2], late[2]; // of this pair of warps
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float other = from(odd ? sums_[0][i] : sums_[0][2 + i], 8);
            early[i] = odd ? other : sums_[0][i];
            late[i] = odd ? sums_[0][2 + i] : other;
        }
        const float first = from(upper ? early[0] : early[1] + late[1], 16), second = from(late[0], 16);
        float x = lane_sum<8>(upper ? first + early[1] + late[1] : early[0] + late[0] + first + second);
        x += from(x, 8);
        return x + from(x, 16);
    }

    // For floats, each of up to eight warps has a butterfly, and one more joins them.
    __device__ __forceinline__ float of_floats(bool half_sums) {
#pragma unroll
        for (int i = 0; half_sums && i < 8; ++i) {
            const float2 pair = __half22float2(bit_cast<half2>(sums_[i / 4][i % 4]));
            sums_[i / 4][i % 4] = pair.x + pair.y;
        }
        float x = butterfly(sums_[0]) + butterfly(sums_[1]);
        x += from(x, 16);
        return x + from(x, 8);
    }

    float sums_[2][4] = {};
};

} // namespace flashrt::one_token
