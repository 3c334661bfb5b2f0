// The lowering of each plan, for each kind of batch.
#pragma once

#include "lower/lower.h"

namespace flashrt {

// A norm and the products of it. Those that are absent are passed over.
struct Projections {
    int tokens;
    const float * x;
    Norm norm;
    float * normed; // optional
    bool constant;
    bool overwrites_input = false;
    Weights matrices[4];
    float * outs[4] = {};
    NormShift shift;
};

// Those of a plan, and its heads with their inputs filled in.
Projections projections_of(Lowering & to, const NormedPlan & plan, HeadsPlan & heads);

void lower_rows(Lowering & to, const RowsPlan & plan);

namespace one_token {

void project(Lowering & to, const Projections & products);
void lower(Lowering & to, const ProjectionPlan & plan);
void lower(Lowering & to, const NormedPlan & plan);
void lower(Lowering & to, const FfnPlan & plan);

} // namespace one_token

namespace batched {

constexpr const char * kOddWidth = "the width is not a multiple of 64";

void stage(Lowering & to, const Staging & in);

// Whether a dense product wants its input in its own order. All of a window's products get that, or none.
bool is_read_in_order(const Weights & matrix, int tokens, Level level, const Device & device);
void multiply_in_order(Lowering & to, const MatmulArgs & all);

Routing take_routing(Lowering & to, const GivenIds & given, int tokens);
void clear_groups(Lowering & to, const Groups & groups);

// `aside` are small products of the same input, which run beside the others if they can.
void project(Lowering & to, const Projections & products, const std::vector<LogitsArgs> & aside = {});
void lower(Lowering & to, const ProjectionPlan & plan);
void lower(Lowering & to, const NormedPlan & plan);
void lower(Lowering & to, const FfnPlan & plan);

} // namespace batched

namespace exact {

// Routed experts of many tokens, on a given route.
void lower(Lowering & to, const FfnPlan & plan);

} // namespace exact

namespace recurrent {

void lower(Lowering & to, const RecurrentPlan & plan);

} // namespace recurrent

namespace attention {

void lower(Lowering & to, const AttentionPlan & plan);
void lower_lone_query(Lowering & to, LoneQueryArgs args);

} // namespace attention

} // namespace flashrt
