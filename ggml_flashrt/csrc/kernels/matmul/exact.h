// Routed experts for many tokens with the bits of stock's MMQ kernels, where those sum each row whole. Needs Hopper.
#pragma once

#include "kernels/matmul/wide.h"

namespace flashrt::exact {

// Quantizes rows as stock does for MMQ. A quantized row is `staged_width` integers as BF16, in their own order, with
// a scale for each 32.
struct QuantizeArgs {
    static constexpr int kWarps = 4;

    const float * x;
    int width, rows;
    batched::Bf16 * values;
    float * scales;
    Rescale rescale;
    float * factors = nullptr; // what the rescale divided each row by
};
Grid configure(QuantizeArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const QuantizeArgs & args);

// Routed NVFP4 products of such rows. A GLU's output goes to `merge.out`.
struct MatmulArgs : batched::WideTiling {
    static constexpr Format kFormat = GGML_TYPE_NVFP4;
};
void launch(const Queue & queue, const Grid & grid, const MatmulArgs & args);

} // namespace flashrt::exact
