// Writing staged rows.
#pragma once

#include <cuda_bf16.h>

#include "kernels/ptx/instructions.cuh"
#include "plan/staging.h"

namespace flashrt::batched {

// Stores columns `column` to `column` + 3 of a row.
__device__ __forceinline__ void store_staged(Bf16 * row, int column, float4 v, bool wide) {
    static_assert(staged_position(2) == 1 && staged_position(2, true) == 1, "columns two apart are neighbours");
    nv_bfloat162 * at = reinterpret_cast<nv_bfloat162 *>(row + staged_position(column, wide));
    at[0] = __floats2bfloat162_rn(v.x, v.z);
    at[staged_position(1, wide) / 2] = __floats2bfloat162_rn(v.y, v.w);
}

// The same for a row that keeps its own order.
__device__ __forceinline__ void store_in_order(Bf16 * row, int column, float4 v) {
    *reinterpret_cast<uint2 *>(row + column) = {bit_cast<uint32_t>(__floats2bfloat162_rn(v.x, v.y)),
                                                bit_cast<uint32_t>(__floats2bfloat162_rn(v.z, v.w))};
}

} // namespace flashrt::batched
