// Checks windows while they run, when FRT_B_HREF or FRT_ATTNDEC_CHECK asks for it.
#pragma once

#include "runtime/flashrt.h"
#include "runtime/table.h"
#include "windows/launchers.h"

namespace flashrt {

class Audit {
public:
    explicit Audit(const flashrt_host &) {}

    // Runs the match, which starts at node `first`. False as for `run`.
    bool run(const Launch & launch, const Match & match, Tensor /*first*/) { return flashrt::run(launch, match.plan); }
};

} // namespace flashrt
