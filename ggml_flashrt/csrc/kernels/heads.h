// What follows the Q, K and V projections.
#pragma once

#include <algorithm>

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

    constexpr int widest() const { return std::max({ops[0].head_size, ops[1].head_size, ops[2].head_size}); }
};

namespace one_token {
void finish_heads(const Queue & queue, const HeadsArgs & args);
}

namespace batched {
void finish_heads(const Queue & queue, const HeadsArgs & args);
}

} // namespace flashrt
