// Attention for one token. It can also finish the heads of Q, K and V, which takes a link out of the chain.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/rows/heads.h"

namespace flashrt::one_token {

struct LoneQueryArgs : AttentionArgs {
    // If `in` is set: Q, K and V, in that order. The kernel before then writes nothing else, and has waited for all
    // that came earlier, so the cache is read ahead of the PDL wait.
    HeadsArgs unfinished;
    int64_t first_rows[2] = {}; // the rows of the K and the V cache that are cell 0
    float * parts = nullptr;    // scratch

    // A split's result for a head: its unnormalized output, largest score and sum.
    constexpr int part_floats() const { return head_size + 4; }
    constexpr size_t all_part_floats() const { return size_t(heads) * splitting.count * part_floats(); }
};

void attend_by_vectors(const Queue & queue, const LoneQueryArgs & args);
void attend_by_mmas(const Queue & queue, const LoneQueryArgs & args);

} // namespace flashrt::one_token
