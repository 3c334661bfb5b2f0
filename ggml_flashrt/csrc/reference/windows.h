// The check of one token, for each kind of plan.
#pragma once

#include "reference/reference.h"
#include "reference/sampler.h"

namespace flashrt::reference {

// What a check works with after the window has run.
struct Inspection {
    const Memory & memory;
    const Trace & trace;
    bool wide; // the order of staged rows
    Sampler sampler;
    Report report;
    double attention_limit;
};

using TokenCheck = std::function<void(Inspection &)>;

// Each reads the token's inputs now, and returns what checks its results later.
TokenCheck prepare_token(const Memory & memory, const ProjectionPlan & plan, int token);
TokenCheck prepare_token(const Memory & memory, const NormedPlan & plan, int token);
TokenCheck prepare_token(const Memory & memory, const FfnPlan & plan, int token);
TokenCheck prepare_token(const Memory & memory, const AttentionPlan & plan, int token);
TokenCheck prepare_token(const Memory & memory, const RecurrentPlan & plan, int token);

} // namespace flashrt::reference
