#include "runtime/launcher.h"

#include "lower/lower.h"

namespace flashrt {

bool Launcher::run(const Queue & queue, const Plan & plan, Level level, Trace * trace) {
    const size_t bytes = lower(plan, level, queue.device, Carver(), trace).scratch.used();
    const char * base = bytes ? scratch_.reserve(bytes, queue.stream) : nullptr;
    if (bytes && !base) {
        return false;
    }
    const Lowering lowered = lower(plan, level, queue.device, Carver(reinterpret_cast<uintptr_t>(base)), trace);
    for (const Step & step : lowered.steps) {
        std::visit([&](const auto & args) { launch(queue, step.grid, args); }, step.args);
    }
    if (trace) {
        *trace = lowered.trace;
    }
    return true;
}

} // namespace flashrt
