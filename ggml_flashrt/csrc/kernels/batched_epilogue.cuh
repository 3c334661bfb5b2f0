// From a product's raw sums to its outputs, four neighbouring rows at a time.
#pragma once

#include "kernels/nvfp4.cuh"
#include "kernels/staging.cuh"
#include "kernels/stock_math.cuh"

namespace flashrt::batched {

class Epilogue {
public:
    __device__ Epilogue(const Product & product, int expert)
        : product_(product), expert_(expert), scale_(load_scale(product.matrix, expert)),
          up_scale_(load_scale(product.up, expert)) {}

    // `column` is the token or the pair. `up` counts only for a GLU.
    __device__ __forceinline__ void store(int column, int row, float4 sums, float4 up) const {
        const Merge & merge = product_.merge;
        const int rows = product_.matrix.rows;
        const size_t at = size_t(column) * rows + row;
        float values[4] = {sums.x, sums.y, sums.z, sums.w};
        const float up_values[4] = {up.x, up.y, up.z, up.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (row + i < rows) {
                values[i] = finish(product_.matrix, values[i], scale_, row + i);
                if (product_.up.data) {
                    values[i] = swiglu(values[i], finish(product_.up, up_values[i], up_scale_, row + i));
                }
                values[i] = apply(merge, values[i], merge.residual ? merge.residual[at + i] : 0.0f);
            }
        }
        const float4 quad{values[0], values[1], values[2], values[3]};
        if (product_.staged) {
            store_staged(product_.staged + size_t(column) * staged_width(rows), row, quad, false);
        }
        if (merge.out && row + 4 <= rows && reinterpret_cast<uintptr_t>(merge.out + at) % 16 == 0) {
            *reinterpret_cast<float4 *>(merge.out + at) = quad;
        } else if (merge.out) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (row + i < rows) {
                    merge.out[at + i] = values[i];
                }
            }
        }
    }

private:
    // Made to depend on the thread, or the compiler would wait for it at once, to move it to a uniform register.
    static __device__ float load_scale(const Matrix & matrix, int expert) {
        return matrix.scale ? matrix.scale[expert + threadIdx.y] : 1.0f;
    }

    __device__ __forceinline__ float finish(const Matrix & matrix, float sum, float scale, int row) const {
        return fmaf(sum * kDecodedGain, scale, matrix.bias ? matrix.bias[expert_ * matrix.rows + row] : 0.0f);
    }

    const Product & product_;
    int expert_;
    float scale_, up_scale_;
};

} // namespace flashrt::batched
