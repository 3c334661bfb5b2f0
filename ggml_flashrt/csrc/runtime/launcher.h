// Runs plans on one backend context's stream.
#pragma once

#include "core/scratch.h"
#include "plan/plans.h"
#include "plan/trace.h"

namespace flashrt {

class Launcher {
public:
    explicit Launcher(Scratch & scratch) : scratch_(scratch) {}

    // False if there was no memory for scratch; nothing was launched then. With `trace`, batched windows keep their
    // intermediate values and say where.
    bool run(const Queue & queue, const Plan & plan, Level level, Trace * trace = nullptr);

private:
    Scratch & scratch_;
};

} // namespace flashrt
