// The routing of many tokens, and the kernels around their experts.
#pragma once

#include "plan/routing.h"
#include "plan/rows.h"
#include "plan/staging.h"

namespace flashrt::batched {

constexpr int kWideGroup = 128;

// Pair `token * slots + slot` belongs to one expert. An expert's pairs are cut into groups, each a matmul tile wide.
// Places are handed out by integer atomics. They vary from run to run, but no result depends on them.
struct Groups {
    struct Head {
        int32_t expert, first;
    };

    int experts = 0, slots = 0, pairs = 0;
    int size = 0;               // pairs in a full group
    int32_t * counts = nullptr; // of each expert's pairs, then of the groups
    Head * heads = nullptr;
    int32_t * members = nullptr; // [experts][pairs]

    // With few pairs, each has a head of its own, which counts if its place begins a group. That saves an atomic.
    constexpr bool head_for_each() const { return pairs <= experts && size < kWideGroup; }

    constexpr int most() const {
        const int partial = experts < pairs ? experts : pairs;
        return pairs ? partial + (pairs - partial) / size : 0;
    }
};

// Each token's experts: chosen from `logits`, or else copied from the given arrays.
struct Routing {
    Groups groups;
    Gating gating;
    const float * logits = nullptr;
    const int32_t * given_ids = nullptr;
    int given_stride = 0;
    const float * given_weights = nullptr; // optional
    int32_t * ids = nullptr;
    float * weights = nullptr;
};

// Router logits of the normed rows, to about 16 bits. It also clears the groups.
struct LogitsArgs {
    const float * x;
    int tokens;
    Norm norm;
    Router router;
    Groups groups;
    float * logits;
    float * shared_logits; // of the shared expert's gate, if there is one
    bool constant;
    int shared_rows = 1; // that the gate has

    constexpr int rows() const { return groups.experts + (router.shared_gate ? shared_rows : 0); }
};
Grid configure(LogitsArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const LogitsArgs & args);

// How the logits' kernel is cut: its warps share out the row, for tiles of 16 experts and of 8 tokens.
struct LogitsTile {
    int warps, expert_tiles, token_tiles;
};
constexpr LogitsTile kNarrowLogits{16, 1, 1}, kWideLogits{8, 4, 2};

// merge(the shared part, plus the sum over slots of part * factor * weight), rounded as in stock's weighted sum.
struct CombineArgs {
    static constexpr int kThreads = 128;

    const float * parts;
    const float * weights;
    const float * shared;        // optional
    const float * shared_logits; // optional; the shared part is weighed by their sigmoid
    int width, tokens, slots;
    Merge merge;
    const float * factors = nullptr; // optional
};
Grid configure(CombineArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const CombineArgs & args);

} // namespace flashrt::batched
