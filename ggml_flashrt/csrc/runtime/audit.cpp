#include "runtime/audit.h"

#include <cmath>

#include "kernels/attention/cache.h"
#include "reference/attention.h"
#include "reference/reference.h"
#include "runtime/audit_device.h"

namespace flashrt {

constexpr int kCheckedCalls = 6;
constexpr int kLeastTokens = 4;

static bool asks_for_vector_kernel() {
    const char * kernel = std::getenv("FRT_ATTNDEC_CHECK_REF");
    return kernel && std::strcmp(kernel, "vec") == 0;
}

// Stock's usual kernel sums in F16, so against it only what is not finite is bad.
static reference::Tally compare_attention(const Queue & queue, const AttentionPlan & plan,
                                          const std::vector<float> & stock, bool vector) {
    const std::vector<float> ours = device_memory(queue).read(plan.out, stock.size());
    reference::Tally tally;
    for (size_t first = 0; first < stock.size(); first += plan.head_size) {
        const auto head = [&](const std::vector<float> & all) {
            return reference::Row(all.begin() + first, all.begin() + first + plan.head_size);
        };
        tally.compare_to_largest(head(ours), head(stock), vector ? reference::kAttentionLimit : INFINITY);
    }
    return tally;
}

Audit::Audit(const flashrt_host & host, Launcher & launcher)
    : host_(host), launcher_(launcher), reference_(switch_on("FRT_B_HREF")),
      attention_period_(switch_number("FRT_ATTNDEC_CHECK", 0)), attention_vector_(asks_for_vector_kernel()),
      checked_calls_(window_table().size()) {}

bool Audit::run(const Queue & queue, const Match & match, Tensor first) {
    const auto * attention = std::get_if<AttentionPlan>(&match.plan);
    const bool against_stock = attention && attention->queries == 1 && is_plain_attention(*attention) &&
                               checks_attention() && match.level != Level::exact &&
                               ++attention_calls_ % attention_period_ == 0 && can_read(queue);
    // Stock goes first, since our output may overwrite the queries.
    const std::vector<float> stock =
        against_stock ? stock_attention(host_, queue, *attention, first, attention_vector_) : std::vector<float>();

    const bool ran = wants_reference(match) && can_read(queue) ? run_against_reference(queue, match, first)
                                                               : launcher_.run(queue, match.plan, match.level);
    if (ran && !stock.empty()) {
        std::fprintf(stderr, "frt-attncheck %s call %ld %s-%dseq %s\n", window_table()[match.window].name.c_str(),
                     attention_calls_, attention_vector_ ? "vec" : "stock", attention->sequences,
                     compare_attention(queue, *attention, stock, attention_vector_).text().c_str());
    }
    return ran;
}

bool Audit::wants_reference(const Match & match) const {
    return reference_ && window_table()[match.window].level == Level::reordered &&
           token_count(match.plan) >= kLeastTokens && checked_calls_[match.window + match.staged] < kCheckedCalls;
}

bool Audit::can_read(const Queue & queue) {
    const bool capturing = is_capturing(queue.stream);
    if (capturing && !said_capturing_) {
        said_capturing_ = true;
        std::fprintf(stderr, "flashrt: calls in a CUDA graph go unchecked; set GGML_CUDA_DISABLE_GRAPHS=1\n");
    }
    return !capturing;
}

bool Audit::run_against_reference(const Queue & queue, const Match & match, Tensor first) {
    std::vector<float> stock;
    if (const auto * attention = std::get_if<AttentionPlan>(&match.plan);
        attention && batched::is_wide(token_count(match.plan))) {
        stock = stock_attention(host_, queue, *attention, first, false);
        if (stock.empty()) {
            return launcher_.run(queue, match.plan, match.level);
        }
    }
    const reference::Check finish =
        reference::prepare(device_memory(queue), match.plan, checked_calls_[match.window], stock);
    Trace trace;
    if (!launcher_.run(queue, match.plan, match.level, &trace)) {
        return false;
    }
    for (size_t row = match.window; row <= match.window + match.staged; ++row) {
        ++checked_calls_[row];
    }
    std::string lines;
    for (const reference::Stage & stage : finish(trace).stages) {
        const size_t row = match.window + (stage.optional && match.staged);
        lines += std::string("frt-href ") + window_table()[row].name + " call " + std::to_string(checked_calls_[row]) +
                 " " + stage.name + " " + stage.tally.text() + "\n";
    }
    // One write, so that whoever stops the program on a call's first line has all of them.
    std::fputs(lines.c_str(), stderr);
    return true;
}

} // namespace flashrt
