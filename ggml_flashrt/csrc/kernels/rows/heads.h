// What follows the Q, K and V projections.
#pragma once

#include <algorithm>

#include "core/device.h"
#include "plan/operands.h"

namespace flashrt {

constexpr int kMaxHeadSize = 256;

struct HeadsArgs {
    const float * in[3] = {}; // [tokens][heads][head_size]
    int heads[3] = {};
    HeadOps ops[3];
    int tokens = 1;
    bool constant = false; // no earlier kernel writes the norm weights

    constexpr int widest() const { return std::max({ops[0].head_size, ops[1].head_size, ops[2].head_size}); }

    // Each projection's heads are cut into shares of `size`. One past the last has no heads.
    struct Share {
        int which, first, count;
    };

    constexpr int shares(int size) const {
        return ceil_div(heads[0], size) + ceil_div(heads[1], size) + ceil_div(heads[2], size);
    }

    constexpr Share share(int index, int size) const {
        int which = 0;
        for (; which < 2 && index >= ceil_div(heads[which], size); ++which) {
            index -= ceil_div(heads[which], size);
        }
        return {which, index * size, std::min(size, heads[which] - index * size)};
    }
};

namespace exact {
void finish_heads(const Queue & queue, const HeadsArgs & args);
}

namespace batched {
void finish_heads(const Queue & queue, const HeadsArgs & args);
}

} // namespace flashrt
