// Rounding to E4M3, with the results of core/fp8.h.
#pragma once

#include <cuda_fp8.h>

#include "core/fp8.h"
#include "kernels/matmul/fp8.h"
#include "kernels/ptx/instructions.cuh"

namespace flashrt::fp8 {

// Rounds values times `rows.inverse`, and adds those that saturate to the count when it goes out of scope.
class Rounder {
public:
    __device__ explicit Rounder(const Fp8Rows & rows) : rows_(rows) {}

    __device__ ~Rounder() {
        if (saturated_ && rows_.saturated) {
            atomicAdd(rows_.saturated, saturated_);
        }
    }

    __device__ __forceinline__ uint16_t operator()(float first, float second) {
        return __nv_cvt_float2_to_fp8x2({scaled(first), scaled(second)}, __NV_SATFINITE, __NV_E4M3);
    }

private:
    __device__ __forceinline__ float scaled(float value) {
        value *= rows_.inverse;
        saturated_ += !(fabsf(value) <= kLastUnsaturated);
        return fminf(value, kLargest); // the conversion would keep a NaN
    }

    Fp8Rows rows_;
    uint32_t saturated_ = 0;
};

// Stores columns `column` to `column` + 3 of a row.
__device__ __forceinline__ void store_quad(uint8_t * row, int column, float4 v, Rounder & round) {
    *reinterpret_cast<uint16_t *>(row + position(column)) = round(v.x, v.z);
    *reinterpret_cast<uint16_t *>(row + position(column + 1)) = round(v.y, v.w);
}

} // namespace flashrt::fp8
