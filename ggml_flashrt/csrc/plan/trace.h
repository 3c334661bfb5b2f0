// Where a batched window left its intermediate values, for the host reference to check stage by stage.
#pragma once

#include "plan/staging.h"

namespace flashrt {

// Rows that the device formed in F32 and then rounded for a matmul.
struct TracedRows {
    const float * exact = nullptr;          // [rows][width]; null for a window's own input, if it has no norm
    const batched::Bf16 * staged = nullptr; // [rows][staged_width(width)], in the order for the plan's tokens
};

// Device pointers, valid until the next window runs. What a window does not have is null.
struct Trace {
    TracedRows input;               // a row for each token, or for each pair with `row_per_slot`
    const float * products[4] = {}; // each projection of a norm, before what follows it
    const float * logits = nullptr; // [tokens][experts]
    const int32_t * ids = nullptr;  // [tokens][slots]
    const float * weights = nullptr;
    const float * shared_logits = nullptr; // [tokens]: of the shared expert's gate
    TracedRows dense_hidden;               // [tokens]
    TracedRows routed_hidden;              // [tokens][slots]. BF16 has F32's range, so the amax rescale is left out.
    const float * shared_part = nullptr;   // [tokens][width]: the shared expert's down projection
    const float * routed_parts = nullptr;  // [tokens][slots][width]: scaled, not yet weighted
    bool in_order = false;                 // staged rows are not permuted
};

} // namespace flashrt
