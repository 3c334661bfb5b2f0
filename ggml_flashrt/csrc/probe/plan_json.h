// Plans and traces as JSON, with the C++ field names. A pointer is its address.
#pragma once

#include <nlohmann/json.hpp>

#include "plan/plans.h"
#include "plan/trace.h"

namespace flashrt {

using nlohmann::json;

// An array may be short.
template <typename T>
void read_field(const json & from, T & to) {
    if constexpr (std::is_pointer_v<T>) {
        to = reinterpret_cast<T>(from.get<uintptr_t>());
    } else if constexpr (std::is_array_v<T>) {
        for (size_t i = 0; i < std::min(from.size(), std::extent_v<T>); ++i) {
            read_field(from[i], to[i]);
        }
    } else {
        from.get_to(to);
    }
}

template <typename T>
json write_field(const T & from) {
    if constexpr (std::is_pointer_v<T>) {
        return reinterpret_cast<uintptr_t>(from);
    } else if constexpr (std::is_array_v<T>) {
        json items = json::array();
        for (const auto & item : from) {
            items.push_back(write_field(item));
        }
        return items;
    } else {
        return from;
    }
}

// A field that is missing or null keeps its default.
#define READ_FIELD(name)                                                                                               \
    if (text.contains(#name) && !text[#name].is_null()) {                                                              \
        read_field(text[#name], value.name);                                                                           \
    }
#define WRITE_FIELD(name) text[#name] = write_field(value.name);
#define JSON_FIELDS(Type, ...)                                                                                         \
    inline void from_json(const json & text, Type & value) {                                                           \
        NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(READ_FIELD, __VA_ARGS__))                                             \
    }                                                                                                                  \
    inline void to_json(json & text, const Type & value) {                                                             \
        NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(WRITE_FIELD, __VA_ARGS__))                                            \
    }

NLOHMANN_JSON_SERIALIZE_ENUM(Activation::Kind, {{Activation::none, "none"},
                                                {Activation::swiglu, "swiglu"},
                                                {Activation::geglu, "geglu"},
                                                {Activation::clamped_swiglu, "clamped_swiglu"},
                                                {Activation::relu_squared, "relu_squared"},
                                                {Activation::gelu, "gelu"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Gating::Score, {{Gating::softmax, "softmax"},
                                             {Gating::sigmoid, "sigmoid"},
                                             {Gating::softmax_of_chosen, "softmax_of_chosen"}})
NLOHMANN_JSON_SERIALIZE_ENUM(RecurrentPlan::Kind,
                             {{RecurrentPlan::delta_net, "delta_net"}, {RecurrentPlan::mamba, "mamba"}})
NLOHMANN_JSON_SERIALIZE_ENUM(RowStep::Op, {{RowStep::load, "load"},
                                           {RowStep::add, "add"},
                                           {RowStep::mul, "mul"},
                                           {RowStep::mul_add, "mul_add"},
                                           {RowStep::scale, "scale"},
                                           {RowStep::norm, "norm"},
                                           {RowStep::rotate, "rotate"},
                                           {RowStep::silu, "silu"},
                                           {RowStep::sigmoid, "sigmoid"},
                                           {RowStep::tanh, "tanh"}})
JSON_FIELDS(Weights, data, scale, bias, width, rows, format, row_bytes)
JSON_FIELDS(Activation, kind, alpha, limit)
JSON_FIELDS(Norm, weight, eps)
JSON_FIELDS(NormShift, centers, bias)
JSON_FIELDS(Affine, factor, offset)
JSON_FIELDS(Merge, out, residual, scaled, affine)
JSON_FIELDS(Gating, experts, slots, score, bias, normalize, least_sum, factor)
JSON_FIELDS(Router, weights, norm_weight, gain, shared_gate)
JSON_FIELDS(Rope, positions, freq_factors, dims, neox, theta_scale, freq_scale, ext_factor, attn_factor, ramp, tokens,
            sections, interleaved)
JSON_FIELDS(HeadOps, head_size, gap, norm, bare_norm, rope, rotation, out, cache_rows, cache_row_bytes, cache_type)
JSON_FIELDS(HeadsPlan, in, heads, ops, tokens)
JSON_FIELDS(GivenIds, ids, stride, slots, experts)
JSON_FIELDS(KvCache, data, cell_stride, head_stride, sequence_stride, type)
JSON_FIELDS(ReadAhead, k, v, pieces)
JSON_FIELDS(RowOperand, data, run, stride, spread, picks)
JSON_FIELDS(RowStep, op, operand, affine, size)
JSON_FIELDS(RowsPlan, values, width, out, overwrites_operand, count, steps)
JSON_FIELDS(Gather, from, out, values, zeroed)
JSON_FIELDS(StateRows, cache, out, width, snapshot_stride, zeroed)
JSON_FIELDS(Slab, data, stride)
JSON_FIELDS(RecurrentPlan, kind, tokens, sequences, snapshots, heads, head_size, groups, x, norm, matrices, inputs,
            sources, history, state, gathered, taps, tap_bias, first_query, first_key, first_value, unit_eps,
            unit_scale, rate_bias, decay, skip, out_norm, norm_width, norm_weights, out)
JSON_FIELDS(ProjectionPlan, tokens, x, row_per_slot, matrix, given, merge)
JSON_FIELDS(NormedPlan, tokens, x, norm, shift, normed, matrices, products, heads, sources, has_heads)
JSON_FIELDS(FfnPlan, tokens, x, norm, shift, normed, router, gating, given, given_weights, dense, routed, activation,
            merge, aside)
JSON_FIELDS(AttentionPlan, head_size, heads, kv_heads, sequences, cells, scale, cap, q, q_head_stride,
            q_sequence_stride, k, v, mask, mask_stride, rows, sinks, out, queries, q_query_stride, mask_query_stride,
            ahead)
JSON_FIELDS(TracedRows, exact, staged)
JSON_FIELDS(Trace, input, products, logits, ids, weights, shared_logits, dense_hidden, routed_hidden, shared_part,
            routed_parts)

} // namespace flashrt
