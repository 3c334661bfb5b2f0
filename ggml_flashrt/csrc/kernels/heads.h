// What follows the Q, K and V projections, for any number of tokens, with stock's bits.
#pragma once

#include "core/device.h"
#include "kernels/operands.h"

namespace flashrt {

constexpr int kMaxHeadSize = 256;

struct HeadsArgs {
    const float * in[3] = {}; // [tokens][heads][head_size]
    int heads[3] = {};
    HeadOps ops[3];
    int tokens = 1;
    bool constant = false; // no earlier kernel writes the norm weights
};
void finish_heads(const Queue & queue, const HeadsArgs & args);

} // namespace flashrt
