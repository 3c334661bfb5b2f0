#include "reference/routing.h"

#include <cfloat>
#include <cmath>

#include "reference/steps.h"

namespace flashrt::reference {
namespace {

struct Score {
    double probability;
    double key;  // what the choice goes by
    double blur; // how far F32 may have moved the key
};

// Of `count` rows in the router's format, with no bias.
Row logits_of(const Memory & memory, const Weights & router, const uint8_t * rows, int count, const Row & normed) {
    const auto bytes = memory.read(rows, count * ggml_row_size(router.format, normed.size()));
    const std::vector<float> weights = decode(router.format, bytes.data(), count * normed.size());
    Row logits;
    for (size_t first = 0; first < weights.size(); first += normed.size()) {
        logits.push_back(dot(&weights[first], normed));
    }
    return logits;
}

std::vector<Score> score(const Memory & memory, const Gating & gating, const Row & logits) {
    const Row bias = memory.row(gating.bias, 0, gating.experts);
    const double top = *std::max_element(logits.begin(), logits.end());
    double total = 0;
    for (double logit : logits) {
        total += std::exp(logit - top);
    }
    std::vector<Score> scores;
    const bool sigmoid = gating.score == Gating::sigmoid;
    for (double logit : logits) {
        if (gating.score == Gating::softmax_of_chosen) {
            scores.push_back({std::exp(logit - top), logit, 0});
            continue;
        }
        const double exponent = sigmoid ? -logit : logit - top;
        const double p = sigmoid ? 1 / (1 + std::exp(exponent)) : std::exp(exponent) / total;
        const double key = p + (gating.bias ? bias[scores.size()] : 0);
        // A fast F32 exp is off by about 2 + 2|x| ULPs. The division and the bias add theirs, and tiny values flush.
        const double ulps = 2 + (2 + 2 * std::abs(exponent)) * (sigmoid ? 1 - p : 1);
        scores.push_back({p, key, FLT_EPSILON * (ulps * p + std::abs(key)) + FLT_MIN});
    }
    return scores;
}

// Each slot must hold the best expert that is left. False if one holds no expert at all.
bool check_choice(Tally & tally, const std::vector<Score> & scores, const Indices & experts) {
    std::vector<bool> taken(scores.size());
    for (int expert : experts) {
        if (expert < 0 || size_t(expert) >= scores.size()) {
            tally.count(false);
            return false;
        }
        bool best = !taken[expert];
        for (size_t other = 0; other < scores.size(); ++other) {
            best &= taken[other] || scores[other].key - scores[expert].key <= scores[other].blur + scores[expert].blur;
        }
        tally.count(best);
        taken[expert] = true;
    }
    return true;
}

Row weigh(const Gating & gating, const std::vector<Score> & scores, const Indices & experts) {
    double total = 0;
    for (int expert : experts) {
        total += scores[expert].probability;
    }
    const double divisor =
        gating.normalize || gating.score == Gating::softmax_of_chosen ? std::max(total, double(gating.least_sum)) : 1;
    Row weights;
    for (int expert : experts) {
        weights.push_back(scores[expert].probability / divisor * gating.factor);
    }
    return weights;
}

} // namespace

Row router_input(const Memory & memory, const FfnPlan & plan, int token) {
    if (!plan.router.norm_weight) {
        return {};
    }
    const int width = plan.routed[0].width;
    Row row = normalize(memory, {plan.router.norm_weight, plan.norm.eps}, memory.row(plan.x, token, width), width);
    for (double & value : row) {
        value *= plan.router.gain;
    }
    return row;
}

Route check_routing(Inspection & inspection, const FfnPlan & plan, int token, const Row & normed) {
    const Memory & memory = inspection.memory;
    const Trace & trace = inspection.trace;
    Report & report = inspection.report;
    const int slots = plan.gating.slots;
    const Row logits = memory.row(trace.logits, token, plan.gating.experts);
    const Weights & router = plan.router.weights;
    Row want = logits_of(memory, router, router.data, plan.gating.experts, normed);
    const Row bias = memory.row(router.bias, 0, plan.gating.experts);
    std::transform(bias.begin(), bias.end(), want.begin(), want.begin(), std::plus());
    report("logits", true).compare(logits, want);
    if (plan.router.shared_gate) {
        report("logits", true)
            .compare(memory.row(trace.shared_logits, token, 1),
                     logits_of(memory, router, plan.router.shared_gate, 1, normed));
    }

    const std::vector<Score> scores = score(memory, plan.gating, logits);
    const Route route{memory.read(trace.ids + size_t(token) * slots, slots), memory.row(trace.weights, token, slots)};
    if (!check_choice(report("ids", true), scores, route.experts)) {
        return {};
    }
    report("weights", true).compare(route.weights, weigh(plan.gating, scores, route.experts));
    return route;
}

} // namespace flashrt::reference
