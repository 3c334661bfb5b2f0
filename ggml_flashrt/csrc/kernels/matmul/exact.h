// Routed experts for many tokens with the bits of stock's MMQ kernels, where those sum each row whole. Needs Hopper.
#pragma once

#include "kernels/matmul/matmul.h"

namespace flashrt::exact {

// Quantizes rows as stock does for MMQ. A quantized row is `staged_width` integers as BF16, in their own order, with
// a scale for each 32.
struct QuantizeArgs {
    const float * x;
    int width, rows;
    batched::Bf16 * values;
    float * scales;
    Rescale rescale;
    float * factors = nullptr; // what the rescale divided each row by
};
void quantize(const Queue & queue, const QuantizeArgs & args);

// Routed products of such rows. A GLU's output goes to `merge.out`.
void matmul(const Queue & queue, const batched::MatmulArgs & args);

} // namespace flashrt::exact
