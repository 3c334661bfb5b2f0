// The double-precision reference for reordered windows. It shares no arithmetic with the kernels.
//
// Each stage is recomputed from the device's own result of the stage before, so that one rounding cannot hide or
// excuse a later fault.
#pragma once

#include <deque>

#include "plan/plans.h"
#include "plan/trace.h"
#include "reference/tally.h"

namespace flashrt::reference {

struct Stage {
    std::string name;
    bool optional; // it belongs to the window's optional part, which has a table row of its own
    Tally tally;
};

// Stages, in the order in which they were first named.
struct Report {
    std::deque<Stage> stages;

    Tally & operator()(const std::string & name, bool optional = false);
};

// Call it once the window has run.
using Check = std::function<Report(const Trace &)>;

// Call it before the window runs: it saves what the window may overwrite. `seed` chooses the samples.
// Prefill attention also takes stock's output, and may be as far from the doubles as that is.
Check prepare(const Memory & memory, const Plan & plan, unsigned seed, const std::vector<float> & stock = {});

} // namespace flashrt::reference
