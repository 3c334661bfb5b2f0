// Runs plans on one backend context's stream.
#pragma once

#include "core/scratch.h"
#include "lower/lower.h"
#include "runtime/flashrt.h"
#include "runtime/table.h"

namespace flashrt {

class Launcher {
public:
    Launcher(const flashrt_host & host, Scratch & scratch) : host_(host), scratch_(scratch) {}

    // False if there was no memory for scratch; nothing was launched then. With `trace`, batched windows keep their
    // intermediate values and say where.
    bool run(const Queue & queue, const Plan & plan, Level level, Trace * trace = nullptr);

    // The same for windows that are lowered together.
    bool run(const Queue & queue, const std::vector<Match> & chain);

private:
    bool run(const Queue & queue, const std::function<Lowering(Carver)> & lower_in, Trace * trace);

    flashrt_host host_;
    Scratch & scratch_;
};

} // namespace flashrt
