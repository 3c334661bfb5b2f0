// The audit's work on the GPU. All of it waits for the stream, so none of it may run during a capture.
#pragma once

#include "match/tensors.h"
#include "plan/attention.h"
#include "reference/memory.h"
#include "runtime/flashrt.h"

namespace flashrt {

// Each read sees the results of all that was queued before it.
reference::Memory device_memory(const Queue & queue);

// What stock's kernel gives for `node`, which `plan` describes. The graph's memory stays as it is.
// Empty, with a notice, if the GPU has no room for the work.
std::vector<float> stock_attention(const flashrt_host & host, const Queue & queue, const AttentionPlan & plan,
                                   Tensor node, bool vector);

} // namespace flashrt
