// What the checks of attention share.
#pragma once

#include "plan/attention.h"
#include "reference/memory.h"

namespace flashrt::reference {

// The largest difference that passes, relative to the largest value of its head.
constexpr double kAttentionLimit = 1e-5;

// One sequence's part of `cache`, as F16 [mask column][KV head][head_size]. Columns that its first query
// cannot see are zero. Other types are rounded to F16, as for stock's MMA kernel.
std::vector<uint16_t> gather_cache(const Memory & memory, const AttentionPlan & plan, const KvCache & cache,
                                   int sequence);

} // namespace flashrt::reference
