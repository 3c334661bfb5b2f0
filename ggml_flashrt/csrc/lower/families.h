// The lowering of each plan, for each kind of batch.
#pragma once

#include "lower/lower.h"

namespace flashrt {

namespace one_token {

void lower(Lowering & to, const ProjectionPlan & plan);
void lower(Lowering & to, const NormedPlan & plan);
void lower(Lowering & to, const FfnPlan & plan);

} // namespace one_token

namespace batched {

Routing take_routing(Carver & scratch, const GivenIds & given, int tokens);

void lower(Lowering & to, const ProjectionPlan & plan);
void lower(Lowering & to, const NormedPlan & plan);
void lower(Lowering & to, const FfnPlan & plan);

} // namespace batched

namespace exact {

// Routed experts of many tokens, on a given route.
void lower(Lowering & to, const FfnPlan & plan);

} // namespace exact

namespace attention {

void lower(Lowering & to, const AttentionPlan & plan);
void lower_lone_query(Lowering & to, LoneQueryArgs args);

} // namespace attention

} // namespace flashrt
