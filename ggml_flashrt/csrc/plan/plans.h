// What a matcher hands to a launcher. Activations are [tokens][width], back to back.
#pragma once

#include <variant>

#include "kernels/attention/attention.h"
#include "kernels/rows/heads.h"
#include "plan/operands.h"

namespace flashrt {

// The experts of each token, in the graph's own memory.
struct GivenIds {
    const int32_t * ids = nullptr;
    int stride = 0; // between tokens
    int slots = 1;
    int experts = 1;
};

// One matrix, or the chosen experts of one.
struct ProjectionPlan {
    int tokens;
    const float * x;
    bool row_per_slot; // each slot has an input row of its own
    Matrix matrix;
    GivenIds given;
    Merge merge;
    bool overwrites_input;
    bool constant;
};

// A norm and up to three projections of it.
struct NormedPlan {
    int tokens;
    const float * x;
    Norm norm;
    float * normed; // null if nothing else reads it
    Matrix matrices[3];
    HeadsArgs heads; // `in` is left to the launcher
    bool has_heads;  // otherwise the products go straight to `heads.ops[i].out`
    bool constant;
};

// A dense FFN, routed experts, or both side by side.
struct FfnPlan {
    int tokens;
    const float * x;
    Norm norm;
    RouterMatrix router; // null if the route is given
    Gating gating;
    GivenIds given;
    const float * given_weights;
    Matrix dense[3]; // gate, up, down
    Matrix routed[3];
    Rescale rescale;
    Merge merge;
    bool constant;
};

// Routed experts of many tokens, on a given route, with stock's bits.
struct ExactExpertsPlan : FfnPlan {};

using Plan = std::variant<ProjectionPlan, NormedPlan, FfnPlan, ExactExpertsPlan, HeadsArgs, AttentionArgs>;

inline int token_count(const Plan & plan) {
    return std::visit(
        [](const auto & part) {
            if constexpr (std::is_same_v<decltype(part), const AttentionArgs &>) {
                return part.sequences * part.queries;
            } else {
                return part.tokens;
            }
        },
        plan);
}

} // namespace flashrt
