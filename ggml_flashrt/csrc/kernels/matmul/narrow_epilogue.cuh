// From a product's raw sums to its outputs.
#pragma once

#include "kernels/matmul/matmul.h"
#include "kernels/matmul/staging.cuh"
#include "kernels/rows/epilogue.cuh"

namespace flashrt::batched {

// Neighbouring rows of one column.
template <int kRows>
struct alignas(4 * kRows) Span {
    float values[kRows];

    __device__ void operator+=(Span other) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
            values[i] += other.values[i];
        }
    }
};

class Epilogue {
public:
    // `gain` is what the sums are too small by. The scales are made to depend on the thread, or the compiler would wait
    // for them at once, to move them to uniform registers.
    __device__ Epilogue(const Product & product, int expert, float gain)
        : product_(product), expert_(expert), gain_(gain),
          scale_(Terms::scale_of(product.matrix, expert + threadIdx.y)),
          up_scale_(Terms::scale_of(product.up, expert + threadIdx.y)) {}

    // `column` is the token or the pair. `up` counts only for a GLU. Four rows may be staged in the `wide` order.
    template <int kRows>
    __device__ __forceinline__ void store(int column, int row, Span<kRows> span, Span<kRows> up,
                                          bool wide = false) const {
        const Merge & merge = product_.merge;
        const Activator activate(product_.activation);
        const int rows = product_.matrix.rows;
        const size_t at = size_t(column) * rows + row;
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
            float & value = span.values[i];
            if (i == 0 || row + i < rows) {
                value = finish(product_.matrix, value, scale_, row + i);
                if (product_.up.data) {
                    value = activate(value, finish(product_.up, up.values[i], up_scale_, row + i));
                } else if (product_.activation.kind) {
                    value = activate(value);
                }
                value = apply(merge, value, merge.residual ? merge.residual[at + i] : 0.0f);
            }
        }
        if (product_.staged) {
            Bf16 * staged = product_.staged + size_t(column) * staged_width(rows);
            if constexpr (kRows == 4) {
                store_staged(staged, row, bit_cast<float4>(span), wide);
            } else {
                staged[staged_position(row)] = bit_cast<Bf16>(__float2bfloat16(span.values[0]));
            }
        }
        if (merge.out && rows % kRows == 0) {
            *reinterpret_cast<Span<kRows> *>(merge.out + at) = span;
        } else if (merge.out) {
#pragma unroll
            for (int i = 0; i < kRows; ++i) {
                if (row + i < rows) {
                    merge.out[at + i] = span.values[i];
                }
            }
        }
    }

private:
    __device__ __forceinline__ float finish(const Weights & matrix, float sum, float scale, int row) const {
        return Terms{scale, Terms::bias_of(matrix, expert_, row)}.fused(sum * gain_);
    }

    const Product & product_;
    int expert_;
    float gain_, scale_, up_scale_;
};

} // namespace flashrt::batched
