// Runs the host reference on this process's memory, for a plan and a trace that tests give as JSON.
#include <cstring>
#include <nlohmann/json.hpp>

#include "probe/probe.h"
#include "reference/reference.h"

using nlohmann::json;

namespace flashrt {

// Pointers are given as addresses, and arrays may be short.
template <typename T>
static void assign(const json & from, T & to) {
    if constexpr (std::is_pointer_v<T>) {
        to = reinterpret_cast<T>(from.get<uintptr_t>());
    } else if constexpr (std::is_array_v<T>) {
        for (size_t i = 0; i < std::min(from.size(), std::extent_v<T>); ++i) {
            assign(from[i], to[i]);
        }
    } else {
        from.get_to(to);
    }
}

// A field that is missing or null keeps its default.
#define FIELD(name)                                                                                                    \
    if (from.contains(#name) && !from[#name].is_null()) {                                                              \
        assign(from[#name], to.name);                                                                                  \
    }
#define FROM_JSON(Type, ...)                                                                                           \
    static void from_json(const json & from, Type & to) {                                                              \
        NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(FIELD, __VA_ARGS__))                                                  \
    }

FROM_JSON(Matrix, data, scale, bias, width, rows)
FROM_JSON(Norm, weight, eps)
FROM_JSON(Affine, factor, offset)
FROM_JSON(Merge, out, residual, scaled, affine)
FROM_JSON(Gating, experts, slots, sigmoid, bias, normalize, least_sum, factor)
FROM_JSON(RouterMatrix, data, bf16)
FROM_JSON(Rope, positions, freq_factors, dims, neox, theta_scale, freq_scale, ext_factor, attn_factor, ramp)
FROM_JSON(HeadOps, head_size, norm, rope, out, cache_rows, cache_row_bytes)
FROM_JSON(HeadsArgs, ops)
FROM_JSON(GivenIds, ids, stride, slots, experts)
FROM_JSON(KvCache, data, cell_stride, head_stride, sequence_stride)
FROM_JSON(ProjectionPlan, tokens, x, row_per_slot, matrix, given, merge)
FROM_JSON(NormedPlan, tokens, x, norm, normed, matrices, heads, has_heads)
FROM_JSON(FfnPlan, tokens, x, norm, router, gating, given, given_weights, dense, routed, merge)
FROM_JSON(AttentionArgs, head_size, heads, kv_heads, sequences, cells, scale, q, q_head_stride, q_sequence_stride, k, v,
          mask, mask_stride, rows, sinks, out, queries, q_query_stride, mask_query_stride)
FROM_JSON(TracedRows, exact, staged)
FROM_JSON(Trace, input, products, logits, ids, weights, dense_hidden, routed_hidden, shared_part, routed_parts)

template <typename T>
static T parse(const json & from) {
    T to{};
    from_json(from, to);
    return to;
}

static Plan parse_plan(const json & from) {
    if (from.contains("matrix")) {
        return parse<ProjectionPlan>(from);
    }
    if (from.contains("matrices")) {
        return parse<NormedPlan>(from);
    }
    return from.contains("q") ? Plan(parse<AttentionArgs>(from)) : Plan(parse<FfnPlan>(from));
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
    for (const reference::Stage & stage : finish(parse<Trace>(json::parse(trace))).stages) {
        stages.push_back({{"name", stage.name}, {"optional", stage.optional}, {"text", stage.tally.text()}});
    }
    thread_local std::string text;
    text = stages.dump();
    return text.c_str();
}
