// Runs the host reference on this process's memory, for a plan and a trace that tests give as JSON.
#include <cstring>

#include "probe/plan_json.h"
#include "probe/probe.h"
#include "reference/reference.h"

namespace flashrt {

static Plan parse_plan(const json & from) {
    if (from.contains("matrix")) {
        return from.get<ProjectionPlan>();
    }
    if (from.contains("state")) {
        return from.get<RecurrentPlan>();
    }
    if (from.contains("matrices")) {
        return from.get<NormedPlan>();
    }
    return from.contains("q") ? Plan(from.get<AttentionPlan>()) : Plan(from.get<FfnPlan>());
}

} // namespace flashrt

using namespace flashrt;

// Where each of a row's `width` values is staged in a batch of `tokens`. Returns the staged width.
PROBE_API int frt_staged_order(int tokens, int width, int32_t * places) {
    for (int k = 0; k < width; ++k) {
        places[k] = batched::staged_position(k, batched::is_wide(tokens));
    }
    return batched::staged_width(width);
}

// `window` stands in for the kernels, and the plan may list stock's output under "stock".
// Returns a JSON list of stages, valid until the thread's next call.
PROBE_API const char * frt_reference_check(const char * plan, const char * trace, unsigned seed, void (*window)()) {
    const reference::Memory memory([](void * to, const void * from, size_t bytes) { std::memcpy(to, from, bytes); });
    const json fields = json::parse(plan);
    const reference::Check finish =
        reference::prepare(memory, parse_plan(fields), seed, fields.value("stock", std::vector<float>()));
    window();
    json stages = json::array();
    for (const reference::Stage & stage : finish(json::parse(trace).get<Trace>()).stages) {
        stages.push_back({{"name", stage.name}, {"optional", stage.optional}, {"text", stage.tally.text()}});
    }
    thread_local std::string text;
    text = stages.dump();
    return text.c_str();
}
