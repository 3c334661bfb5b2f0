// F32 operands for the tensor cores, as a high and a low BF16 half. Together they keep 16 bits.
#pragma once

#include <cuda_bf16.h>

#include "kernels/ptx/instructions.cuh"

namespace flashrt {

// The high halves of two values, then their low ones.
__device__ __forceinline__ uint2 split_pair(float first, float second) {
    const nv_bfloat162 high = __floats2bfloat162_rn(first, second);
    const float2 kept = __bfloat1622float2(high);
    return {bit_cast<uint32_t>(high), bit_cast<uint32_t>(__floats2bfloat162_rn(first - kept.x, second - kept.y))};
}

// A 16 x 16 operand. As the second one of a product, it is held as load_tiles gives two tiles of 16 x 8.
struct SplitTile {
    uint4 high, low;
};

// The sums of a 16 x 16 product, as two of an MMA's tiles.
struct TileSums {
    float of[2][4] = {};

    // As the first operand of another product.
    __device__ __forceinline__ SplitTile split() const {
        const uint2 a = split_pair(of[0][0], of[0][1]), b = split_pair(of[0][2], of[0][3]),
                    c = split_pair(of[1][0], of[1][1]), d = split_pair(of[1][2], of[1][3]);
        return {{a.x, b.x, c.x, d.x}, {a.y, b.y, c.y, d.y}};
    }

    __device__ __forceinline__ void add(const SplitTile & a, const SplitTile & b) {
        add(a.low, b.high);
        add(a.high, b.low);
        add(a.high, b.high);
    }

    __device__ __forceinline__ void add(uint4 a, uint4 b) {
        mma_bf16(of[0], a, b.x, b.y);
        mma_bf16(of[1], a, b.z, b.w);
    }

    // Calls `use(sum, row, column)` for the lane's own sums.
    template <typename Use>
    __device__ __forceinline__ void each(Use use) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            use(of[i / 4][i % 4], threadIdx.x % 32 / 4 + i % 4 / 2 * 8, threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2);
        }
    }
};

} // namespace flashrt
