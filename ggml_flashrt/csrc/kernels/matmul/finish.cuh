// From the sums of four neighbouring rows of a dense product to its output: scale, bias, and an activation or the
// merge.
#pragma once

#include "kernels/matmul/matmul.h"
#include "kernels/rows/epilogue.cuh"

namespace flashrt::batched {

class QuadEpilogue {
public:
    // `gains` are what the sums are too small by: the matrix's, then up's.
    __device__ __forceinline__ QuadEpilogue(const Product & product, int row, float2 gains = {1.0f, 1.0f})
        : product_(product), row_(row), own_(product.matrix, row, gains.x), up_(product.up, row, gains.y) {}

    // Returns the values, and stores them if the product has an output. `up` counts only for a GLU.
    __device__ __forceinline__ float4 store(size_t token, float4 x, float4 up) const {
        const Merge & merge = product_.merge;
        const size_t at = token * product_.matrix.rows + row_;
        const Activation::Kind kind = product_.activation.kind;
        const Activator activate(kind == Activation::gelu ? Activation{Activation::geglu} : product_.activation);
        x = own_.of(x);
        if (kind == Activation::relu_squared) {
            x = {activate(x.x), activate(x.y), activate(x.z), activate(x.w)};
        } else if (kind) {
            up = product_.up.data ? up_.of(up) : float4{1, 1, 1, 1};
            x = {activate(x.x, up.x), activate(x.y, up.y), activate(x.z, up.z), activate(x.w, up.w)};
        } else {
            x = apply(merge, x, merge.residual ? *reinterpret_cast<const float4 *>(merge.residual + at) : float4{});
        }
        if (merge.out) {
            *reinterpret_cast<float4 *>(merge.out + at) = x;
        }
        return x;
    }

private:
    struct QuadTerms {
        float scale, biases[4];

        __device__ __forceinline__ QuadTerms(const Weights & matrix, int row, float gain)
            : scale(gain * Terms::scale_of(matrix, 0)) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                biases[i] = Terms::bias_of(matrix, 0, row + i);
            }
        }

        __device__ __forceinline__ float4 of(float4 sums) const {
            const auto row = [&](int i, float sum) { return Terms{scale, biases[i]}.fused(sum); };
            return {row(0, sums.x), row(1, sums.y), row(2, sums.z), row(3, sums.w)};
        }
    };

    const Product & product_;
    int row_;
    QuadTerms own_, up_;
};

} // namespace flashrt::batched
