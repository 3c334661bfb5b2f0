#include "reference/reference.h"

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

int token_count(const Plan & plan) {
    return std::visit(
        [](const auto & part) {
            if constexpr (std::is_same_v<decltype(part), const AttentionArgs &>) {
                return part.sequences;
            } else {
                return part.tokens;
            }
        },
        plan);
}

Check prepare(const Memory & memory, const Plan & plan, unsigned seed) {
    Sampler sampler(seed);
    std::vector<TokenCheck> checks;
    for (int token : sampler.tokens(token_count(plan))) {
        checks.push_back(std::visit([&](const auto & part) { return prepare_token(memory, part, token); }, plan));
    }
    return [memory, wide = batched::is_wide(token_count(plan)), sampler, checks](const Trace & trace) {
        Inspection inspection{memory, trace, wide, sampler, {}};
        for (const TokenCheck & check : checks) {
            check(inspection);
        }
        return inspection.report;
    };
}

} // namespace flashrt::reference
