// Dense products with weights and activations in FP8 (E4M3). The matmul needs Hopper.
#pragma once

#include "kernels/matmul/matmul.h"

namespace flashrt::fp8 {

// A copy of a matrix is panels of 128 rows by 128 values, padded with zeros: [rows / 128][width / 128][128][128].
constexpr int kPanelSide = 128;

constexpr size_t copy_bytes(const Matrix & matrix) {
    return round_up(matrix.rows, kPanelSide) * round_up(matrix.width, kPanelSide);
}

// Weights and staged rows hold a block's even values first, since a GLU's lane ends with two that lie two apart.
constexpr int position(int k) {
    return k / kBlockValues * kBlockValues + k % 2 * (kBlockValues / 2) + k % kBlockValues / 2;
}

// Rounds the weights of a matrix that has `fp8`.
void make_copy(const Queue & queue, const Matrix & matrix, uint8_t * copy);

// Staged rows are `width` bytes here. Only a GLU is staged.
void matmul(const Queue & queue, const batched::MatmulArgs & args);

} // namespace flashrt::fp8
