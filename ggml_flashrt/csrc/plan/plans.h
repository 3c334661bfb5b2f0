// What a matcher hands to the lowering. Activations are [tokens][width], back to back.
//
// `constant` says that no earlier kernel writes the weights, so that a kernel may load them ahead of its PDL wait.
#pragma once

#include <optional>
#include <variant>

#include "plan/activation.h"
#include "plan/attention.h"
#include "plan/program.h"
#include "plan/recurrent.h"
#include "plan/routing.h"

namespace flashrt {

// What a window promises; docs/numerics.md has the terms.
enum class Level { exact, reordered, approximate, invariant };

// One matrix, or the chosen experts of one.
struct ProjectionPlan {
    int tokens;
    const float * x;
    bool row_per_slot; // each slot has an input row of its own
    Weights matrix;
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
    Weights matrices[3];
    float * products[3];        // where other nodes read a product that also has heads; optional
    HeadsPlan heads;            // `in` is left to the lowering
    int sources[3] = {0, 1, 2}; // the product of each of those
    bool has_heads;             // otherwise the products go straight to `heads.ops[i].out`
    bool overwrites_input;
    bool constant;
    std::optional<JoinedHeads> joined;
    NormShift shift;
};

// Rows of a cache that the host copies in the middle of a window, for a later layer.
struct Gather {
    RowOperand from;
    float * out = nullptr;
    int values = 0;
    float * zeroed = nullptr; // a row that is cleared first; optional
};

// A dense FFN, routed experts, or both side by side.
struct FfnPlan {
    int tokens;
    const float * x;
    Norm norm;
    float * normed; // null if nothing else reads it; only with a router
    Router router;
    Gating gating;
    GivenIds given;
    const float * given_weights;
    Weights dense[3]; // gate, up and down; an activation of one argument has no up, and with no down it is the output
    Weights routed[3];
    Activation activation;
    Rescale rescale;
    Merge merge;
    bool constant;
    Gather aside;    // optional
    NormShift shift; // not with a router
};

using Plan = std::variant<ProjectionPlan, NormedPlan, FfnPlan, HeadsPlan, AttentionPlan, RecurrentPlan, RowsPlan>;

inline int token_count(const Plan & plan) {
    return std::visit(
        [](const auto & part) {
            if constexpr (std::is_same_v<decltype(part), const AttentionPlan &>) {
                return part.sequences * part.queries;
            } else if constexpr (std::is_same_v<decltype(part), const RowsPlan &>) {
                return 1; // its values are not told apart by token
            } else {
                return part.tokens;
            }
        },
        plan);
}

} // namespace flashrt
