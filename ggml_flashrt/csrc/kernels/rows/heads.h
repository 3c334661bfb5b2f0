// Head norms, RoPE, rotations and the KV store. A warp takes a few heads of one token.
#pragma once

#include <algorithm>

#include "core/device.h"
#include "plan/heads.h"

namespace flashrt {

struct HeadsArgs : HeadsPlan {
    static constexpr int kWarps = 4, kMostHeads = 4;

    constexpr int widest() const { return std::max({ops[0].head_size, ops[1].head_size, ops[2].head_size}); }
    constexpr int warp_heads() const { return tokens > 128 && is_plain() ? kMostHeads : 1; }

    // Each projection's heads are cut into shares of `size`. One past the last has no heads.
    struct Share {
        int which, first, count;
    };

    constexpr Share share(int index, int size) const {
        int which = 0;
        for (; which < 2 && index >= ceil_div(heads[which], size); ++which) {
            index -= ceil_div(heads[which], size);
        }
        return {which, index * size, std::min(size, heads[which] - index * size)};
    }
};
Grid configure(HeadsArgs & args, const Device & device);

// With stock's bits.
struct ExactHeadsArgs : HeadsArgs {};
void launch(const Queue & queue, const Grid & grid, const ExactHeadsArgs & args);

// For plain heads only.
struct BatchedHeadsArgs : HeadsArgs {
    static constexpr int kWidest = 256;
};
void launch(const Queue & queue, const Grid & grid, const BatchedHeadsArgs & args);

} // namespace flashrt
