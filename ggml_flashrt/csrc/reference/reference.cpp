#include "reference/reference.h"

#include <cmath>
#include <cstring>

#include "ggml.h"
#include "reference/attention.h"
#include "reference/windows.h"

namespace flashrt::reference {

Tally & Report::operator()(const std::string & name, bool optional) {
    for (Stage & stage : stages) {
        if (stage.name == name) {
            return stage.tally;
        }
    }
    return stages.emplace_back(Stage{name, optional, {}}).tally;
}

static Report inspect(const std::vector<TokenCheck> & checks, Inspection inspection) {
    for (const TokenCheck & check : checks) {
        check(inspection);
    }
    return inspection.report;
}

// How far from the doubles attention would be, had it written `values` to `out`.
static Tally measure(const std::vector<TokenCheck> & checks, const float * out, const std::vector<float> & values) {
    const Memory memory([&](void * to, const void * from, size_t bytes) {
        std::memcpy(to, &values[static_cast<const float *>(from) - out], bytes);
    });
    return inspect(checks, {memory, {}, false, Sampler(0), {}, INFINITY}).stages.front().tally;
}

Check prepare(const Memory & memory, const Plan & plan, unsigned seed, const std::vector<float> & stock) {
    Sampler sampler(seed);
    std::vector<TokenCheck> checks;
    for (int token : sampler.tokens(token_count(plan))) {
        const auto check_of = [&](const auto & part) -> TokenCheck {
            if constexpr (std::is_same_v<decltype(part), const HeadsPlan &> ||
                          std::is_same_v<decltype(part), const RowsPlan &>) {
                GGML_ABORT("an exact window is checked by its bits");
            } else {
                return prepare_token(memory, part, token);
            }
        };
        checks.push_back(std::visit(check_of, plan));
    }
    Report report;
    double limit = kAttentionLimit;
    if (!stock.empty()) {
        report("attention-stock") = measure(checks, std::get<AttentionPlan>(plan).out, stock);
        limit = std::max(limit, report("attention-stock").worst);
    }
    const bool wide = batched::is_wide(token_count(plan));
    return [=](const Trace & trace) { return inspect(checks, {memory, trace, wide, sampler, report, limit}); };
}

} // namespace flashrt::reference
