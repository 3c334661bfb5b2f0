// A dense FFN, routed experts, or both side by side.
#include <cmath>

#include "reference/routing.h"
#include "reference/steps.h"

namespace flashrt::reference {

static double activate(const Activation & activation, double gate, double up) {
    switch (activation.kind) {
    case Activation::swiglu:
        return up * gate * sigmoid(gate);
    case Activation::geglu:
        return up * gate / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (gate + 0.044715 * gate * gate * gate)));
    case Activation::clamped_swiglu:
        gate = std::min<double>(gate, activation.limit);
        return (std::clamp<double>(up, -activation.limit, activation.limit) + 1) * gate *
               sigmoid(activation.alpha * gate);
    case Activation::relu_squared:
        return gate > 0 ? gate * gate : 0;
    case Activation::gelu:
        return activate({Activation::geglu}, gate, 1);
    case Activation::none:
        break;
    }
    return NAN;
}

// Checks a hidden row and its rounding, and returns what the down projection read, if there is one.
static Row check_glu(Inspection & inspection, const std::string & stage, const Activation & activation,
                     const Weights * matrices, int expert, const Row & in, const TracedRows & hidden, size_t row) {
    const Memory & memory = inspection.memory;
    const int width = matrices[0].rows;
    const Indices channels = inspection.sampler.channels(width);
    Row want = project(memory, matrices[0], expert, in, channels);
    const Row up = matrices[1].data ? project(memory, matrices[1], expert, in, channels) : want;
    for (size_t i = 0; i < want.size(); ++i) {
        want[i] = activate(activation, want[i], up[i]);
    }
    inspection.report(stage).compare(memory.pick(hidden.exact, row, width, channels), want);
    return matrices[2].data ? check_rounding(inspection, stage + "-rounding", memory.row(hidden.exact, row, width),
                                             hidden.staged, row)
                            : Row();
}

// The graph's amax rescale divides a hidden row by a factor and multiplies the product by it again, so it drops out.
static void check_experts(Inspection & inspection, const FfnPlan & plan, int token, const Route & route, const Row & in,
                          const Row & residual) {
    const Memory & memory = inspection.memory;
    const Trace & trace = inspection.trace;
    Report & report = inspection.report;
    const int width = plan.routed[2].rows;
    const Indices channels = inspection.sampler.channels(width);
    Row sum(channels.size());
    const auto add_part = [&](const char * stage, const Weights & down, int expert, const Row & hidden,
                              const float * parts, size_t row, double weight) {
        const Row part = memory.pick(parts, row, width, channels);
        report(stage).compare(part, project(memory, down, expert, hidden, channels));
        for (size_t i = 0; i < sum.size(); ++i) {
            sum[i] += weight * part[i];
        }
    };
    for (size_t slot = 0; slot < route.experts.size(); ++slot) {
        const size_t pair = size_t(token) * plan.gating.slots + slot;
        const int expert = route.experts[slot];
        const Row hidden =
            check_glu(inspection, "moe-glu", plan.activation, plan.routed, expert, in, trace.routed_hidden, pair);
        add_part("moe-part", plan.routed[2], expert, hidden, trace.routed_parts, pair, route.weights[slot]);
    }
    if (plan.dense[0].data) {
        const Row hidden =
            check_glu(inspection, "moe-shglu", plan.activation, plan.dense, 0, in, trace.dense_hidden, token);
        add_part("moe-shpart", plan.dense[2], 0, hidden, trace.shared_part, token,
                 plan.router.shared_gate ? sigmoid(memory.row(trace.shared_logits, token, 1)[0]) : 1);
    }
    check_merge(memory, report("moe-sum"), plan.merge, token, width, channels, sum, residual);
}

TokenCheck prepare_token(const Memory & memory, const FfnPlan & plan, int token) {
    const int slots = plan.gating.slots;
    const Weights * matrices = slots ? plan.routed : plan.dense;
    const int width = matrices[0].width;
    const Row normed = normalize(memory, plan.norm, plan.shift, memory.row(plan.x, token, width));
    const Row routed_by = router_input(memory, plan, token);
    const Row residual = memory.row(plan.merge.residual, token, matrices[2].rows);
    const Route given = plan.given_weights ? Route{given_experts(memory, plan.given, token),
                                                   memory.row(plan.given_weights, token, slots)}
                                           : Route{};
    return [=](Inspection & inspection) {
        const Memory & memory = inspection.memory;
        const Trace & trace = inspection.trace;
        Report & report = inspection.report;
        const Row exact =
            plan.norm.weight ? memory.row(plan.normed ? plan.normed : trace.input.exact, token, width) : normed;
        if (plan.norm.weight) {
            report("norm", plan.router.weights.data != nullptr).compare(exact, normed);
        }
        const Route route = plan.router.weights.data
                                ? check_routing(inspection, plan, token, routed_by.empty() ? exact : routed_by)
                                : given;
        const Row in = check_rounding(inspection, "rounding", exact, trace.input.staged, token);
        if (slots) {
            check_experts(inspection, plan, token, route, in, residual);
        } else if (!plan.dense[2].data) {
            check_glu(inspection, "glu", plan.activation, plan.dense, 0, in, {plan.merge.out}, token);
        } else {
            const Row hidden =
                check_glu(inspection, "glu", plan.activation, plan.dense, 0, in, trace.dense_hidden, token);
            check_product(inspection, report("down"), plan.dense[2], 0, hidden, plan.merge, token, residual);
        }
    };
}

} // namespace flashrt::reference
