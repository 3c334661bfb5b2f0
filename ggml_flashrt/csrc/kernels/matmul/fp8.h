// Dense products with weights and activations in FP8 (E4M3). The matmul needs Hopper.
#pragma once

#include "kernels/matmul/wide.h"

namespace flashrt::fp8 {

// A copy of a matrix is panels of 128 rows by 128 values, padded with zeros: [rows / 128][width / 128][128][128].
constexpr int kPanelSide = 128;

constexpr size_t copy_bytes(const Weights & matrix) {
    return round_up(matrix.rows, kPanelSide) * round_up(matrix.width, kPanelSide);
}

// Weights and staged rows hold a block's even values first, since a GLU's lane ends with two that lie two apart.
constexpr int position(int k) {
    return k / kBlockValues * kBlockValues + k % 2 * (kBlockValues / 2) + k % kBlockValues / 2;
}

constexpr bool can_copy(Format format) {
    return format == GGML_TYPE_NVFP4 || format == GGML_TYPE_F16 || format == GGML_TYPE_BF16;
}

// Rounds a matrix's weights, times `inverse`.
struct CopyArgs {
    static constexpr int kWarps = 8;

    Weights matrix;
    float inverse;
    uint8_t * copy;
};
Grid configure(CopyArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const CopyArgs & args);

// Staged rows are `width` bytes here.
struct MatmulArgs : batched::WideTiling {};
void launch(const Queue & queue, const Grid & grid, const MatmulArgs & args);

} // namespace flashrt::fp8
