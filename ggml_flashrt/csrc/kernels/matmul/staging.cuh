// Writing staged rows.
#pragma once

#include <cuda_bf16.h>

#include "plan/staging.h"

namespace flashrt::batched {

// Stores columns `column` to `column` + 3 of a row.
__device__ __forceinline__ void store_staged(Bf16 * row, int column, float4 v, bool wide) {
    static_assert(staged_position(2) == 1 && staged_position(2, true) == 1, "columns two apart are neighbours");
    nv_bfloat162 * at = reinterpret_cast<nv_bfloat162 *>(row + staged_position(column, wide));
    at[0] = __floats2bfloat162_rn(v.x, v.z);
    at[staged_position(1, wide) / 2] = __floats2bfloat162_rn(v.y, v.w);
}

} // namespace flashrt::batched
