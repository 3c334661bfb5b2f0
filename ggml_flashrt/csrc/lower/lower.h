// Turns a plan into kernel launches.
#pragma once

#include "core/scratch.h"
#include "match/join_heads.h"
#include "plan/plans.h"
#include "plan/trace.h"

namespace flashrt {

struct Launch {
    Queue queue;
    Scratch & scratch;
    Trace * trace = nullptr; // if set, batched windows keep their intermediate values and say where

    // Runs `carve` twice: to measure, then on real memory. False if there is none; nothing was launched then.
    template <typename Carve>
    bool allocate(Carve carve) const {
        Carver measure(nullptr);
        carve(measure);
        char * base = scratch.reserve(measure.used(), queue.stream);
        Carver real(base);
        carve(real);
        return base != nullptr;
    }
};

namespace one_token {

bool run(const Launch & launch, const ProjectionPlan & plan);
bool run(const Launch & launch, const NormedPlan & plan, std::optional<JoinedHeads> joined = {});
bool run(const Launch & launch, const FfnPlan & plan);
bool run(const Launch & launch, const AttentionArgs & plan);

} // namespace one_token

namespace exact {

bool run(const Launch & launch, const ExactExpertsPlan & plan);
bool run(const Launch & launch, const HeadsArgs & plan);

} // namespace exact

namespace batched {

Routing take_routing(Carver & carver, const GivenIds & given, int tokens);

bool run(const Launch & launch, const ProjectionPlan & plan);
bool run(const Launch & launch, const NormedPlan & plan);
bool run(const Launch & launch, const FfnPlan & plan);
bool run(const Launch & launch, const AttentionArgs & plan);

} // namespace batched

// False if there was no memory for scratch; nothing was launched then.
inline bool run(const Launch & launch, const Plan & plan) {
    return std::visit(
        [&](const auto & part) {
            using Part = std::decay_t<decltype(part)>;
            if constexpr (std::is_same_v<Part, HeadsArgs> || std::is_same_v<Part, ExactExpertsPlan>) {
                return exact::run(launch, part);
            } else {
                return token_count(plan) == 1 ? one_token::run(launch, part) : batched::run(launch, part);
            }
        },
        plan);
}

} // namespace flashrt
