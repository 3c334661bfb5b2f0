// At one token, attention's kernel can do the work of the qkrope stage before it.
#pragma once

#include <optional>

#include "match/tensors.h"
#include "plan/plans.h"

namespace flashrt {

// Nothing unless the projections give just this attention's queries, and new rows of its cache.
std::optional<JoinedHeads> join_heads(const NormedPlan & normed, const AttentionPlan & attention, Tensor node);

} // namespace flashrt
