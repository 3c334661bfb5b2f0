// At one token, attention's kernel can do the work of the qkrope stage before it.
#pragma once

#include <optional>

#include "kernels/attention/lone_query.h"
#include "match/tensors.h"
#include "plan/plans.h"

namespace flashrt {

struct JoinedHeads {
    one_token::LoneQueryArgs attention;
    int lanes[3]; // the projections that give Q, K and V
};

// Nothing unless the projections give just this attention's queries, and new rows of its cache.
std::optional<JoinedHeads> join_heads(const NormedPlan & normed, const AttentionArgs & attention, Tensor node);

} // namespace flashrt
