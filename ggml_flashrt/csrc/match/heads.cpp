// The stage qkrope, and x_qkrope, which is that stage alone for one projection.
#include "match/heads.h"

#include <algorithm>
#include <cmath>

#include "ggml-impl.h"
#include "match/matchers.h"
#include "match/parts.h"
#include "match/stock_rules.h"

namespace flashrt {
namespace {

bool is_heads(Tensor t, const Lane & lane, int tokens) {
    return t->ne[0] <= kMaxHeadSize && t->ne[0] * t->ne[1] == lane.rows && t->ne[2] == tokens && t->ne[3] == 1 &&
           (!lane.ops.head_size || lane.ops.head_size == t->ne[0]);
}

bool take_rope(Walk & walk, Lane & lane, int tokens) {
    Walk ahead = walk;
    Tensor node = lane.ops.rope.positions || lane.ops.rotation ? nullptr : ahead.take(GGML_OP_ROPE, lane.out);
    if (!node || !is_heads(node, lane, tokens)) {
        return false;
    }
    const auto real = [&](int i) { return ggml_get_op_params_f32(node, i); };
    const int dims = ggml_get_op_params_i32(node, 1), mode = ggml_get_op_params_i32(node, 2);
    const int offset = ggml_get_op_params_i32(node, 15);
    const bool sectioned = mode == GGML_ROPE_TYPE_MROPE || mode == GGML_ROPE_TYPE_IMROPE;
    const int32_t * sections = node->op_params + 11;
    if ((mode != GGML_ROPE_TYPE_NORMAL && mode != GGML_ROPE_TYPE_NEOX && !sectioned) || dims % 2 || node->ne[0] % 2 ||
        offset != 0 || (sectioned && !(sections[0] || sections[1] || sections[2]))) {
        return false;
    }
    Rope & rope = lane.ops.rope;
    rope = {data_of<int32_t>(node->src[1]),
            data_of(node->src[2]),
            dims,
            mode != GGML_ROPE_TYPE_NORMAL,
            std::pow(real(5), -2.0f / dims),
            real(6),
            real(7),
            real(8)};
    ggml_rope_yarn_corr_dims(dims, ggml_get_op_params_i32(node, 4), real(5), real(9), real(10),
                             ggml_rope_get_truncate(node), rope.ramp);
    if (sectioned) {
        rope.tokens = tokens;
        std::copy_n(sections, 4, rope.sections);
        rope.interleaved = mode == GGML_ROPE_TYPE_IMROPE;
    }
    lane.ops.head_size = node->ne[0];
    lane.out = node;
    lane.inputs.insert(lane.inputs.end(), {node->src[1], node->src[2]});
    walk = ahead;
    return true;
}

bool take_rotation(Walk & walk, Lane & lane) {
    Tensor node = lane.ops.rotation ? nullptr : walk.peek(GGML_OP_MUL_MAT);
    const int size = node ? rotation_size(node) : 0;
    if (!size || origin(node->src[1]) != lane.out || lane.ops.head_size % size || lane.rows % size ||
        !walk.take(GGML_OP_MUL_MAT)) {
        return false;
    }
    lane.ops.rotation = size;
    lane.ops.rotation_factor = rotation_factor(size);
    lane.out = node;
    return true;
}

bool take_store(Walk & walk, Lane & lane, int tokens) {
    Tensor node = walk.peek(GGML_OP_SET_ROWS);
    if (!node || origin(node->src[0]) != lane.out || !walk.site().stores_to(node->type) || node->ne[0] != lane.rows ||
        node->nb[0] != ggml_type_size(node->type) || node->ne[2] * node->ne[3] != 1 ||
        lane.ops.head_size % ggml_blck_size(node->type)) {
        return false;
    }
    Tensor rows = node->src[1];
    if (rows->type != GGML_TYPE_I64 || !ggml_is_contiguous(rows) || ggml_nelements(rows) != tokens) {
        return false;
    }
    lane.ops.cache_rows = data_of<int64_t>(rows);
    lane.ops.cache_row_bytes = node->nb[1];
    lane.ops.cache_type = node->type;
    lane.out = node;
    lane.inputs.push_back(rows);
    walk.advance();
    return true;
}

// The lane as a norm of `in` sees it. That may be the first part of each head, whose rest is a gate.
std::optional<Lane> as_heads(Lane lane, Tensor in, int tokens) {
    const int64_t stride = lane.rows / in->ne[1];
    if (lane.ops.head_size || lane.ops.rotation || viewed(in) != viewed(lane.out) || in->data != lane.out->data ||
        stride * in->ne[1] != lane.rows || (in->ne[1] > 1 && in->nb[1] != stride * sizeof(float)) ||
        (tokens > 1 && in->nb[2] != lane.rows * sizeof(float)) || stride % 4 || !stock_norms_by_quads(in)) {
        return {};
    }
    lane.ops.gap = stride - in->ne[0];
    lane.rows = in->ne[0] * in->ne[1];
    return is_heads(in, lane, tokens) ? std::optional(lane) : std::nullopt;
}

bool take_bare_norm(Walk & walk, Lane & lane, int tokens) {
    Walk ahead = walk;
    Tensor norm = ahead.take(GGML_OP_RMS_NORM);
    const auto next = norm ? as_heads(lane, norm->src[0], tokens) : std::nullopt;
    if (!next || ahead.peek(GGML_OP_MUL) || ahead.peek(GGML_OP_SCALE)) {
        return false;
    }
    lane = *next;
    lane.out = norm;
    lane.ops.head_size = norm->ne[0];
    lane.ops.norm.eps = ggml_get_op_params_f32(norm, 0);
    lane.ops.bare_norm = true;
    walk = ahead;
    return true;
}

bool take_head_norm(Walk & walk, Lane & lane, int tokens) {
    Walk ahead = walk;
    const auto norm = take_strided_norm(ahead);
    const auto heads = norm ? as_heads(lane, norm->in, tokens) : std::nullopt;
    // Stock would fuse a following ADD, with one rounding less.
    if (!heads || ahead.peek(GGML_OP_ADD)) {
        return false;
    }
    Lane next = *heads;
    next.out = norm->out;
    next.ops.norm = norm->norm;
    next.ops.head_size = norm->out->ne[0];
    next.constant &= is_constant(norm->weight);
    next.inputs.push_back(norm->weight);
    if (ahead.peek(GGML_OP_ROPE)) {
        const int normed = ahead.last();
        if (!take_rope(ahead, next, tokens)) {
            return false;
        }
        Walk stored = ahead;
        Lane with_store = next;
        const bool adjacent = ahead.last() == normed + 1;
        next.ops.fused = walk.exact() && adjacent && !next.ops.rope.tokens &&
                         (ahead.stock_fuses(walk.next(), {next.out}) ||
                          (take_store(stored, with_store, tokens) && stored.last() == normed + 3 &&
                           stored.stock_fuses(walk.next(), {with_store.out})));
    }
    lane = next;
    walk = ahead;
    return true;
}

bool extend(Walk & walk, Lane & lane, int tokens) {
    return !lane.ops.cache_rows &&
           (take_head_norm(walk, lane, tokens) || take_bare_norm(walk, lane, tokens) || take_rope(walk, lane, tokens) ||
            take_rotation(walk, lane) || take_store(walk, lane, tokens));
}

} // namespace

bool extend_lanes(Walk & walk, std::vector<Lane> & lanes, std::vector<Lane> products, int tokens) {
    const auto extends = [&](Lane & lane) { return extend(walk, lane, tokens); };
    if (std::any_of(lanes.begin(), lanes.end(), extends)) {
        return true;
    }
    const auto fork = lanes.size() < 3 ? std::find_if(products.begin(), products.end(), extends) : products.end();
    return fork != products.end() && (lanes.push_back(*fork), true);
}

int head_size_of(const Lane & lane) {
    if (lane.ops.head_size) {
        return lane.ops.head_size;
    }
    const int unit = std::max<int>(lane.ops.rotation, ggml_blck_size(lane.ops.cache_type));
    int size = std::max(std::min(lane.rows, 128) / unit, 1) * unit;
    while (lane.rows % size) {
        size -= unit;
    }
    return size;
}

bool match_heads(Walk & walk, Plan & plan) {
    Tensor first = walk.peek(GGML_OP_RMS_NORM), in = first ? first->src[0] : nullptr;
    if (!in || !walk.takes_tokens(in->ne[2]) || !is_floats(in, ggml_nelements(in)) || !is_aligned(in)) {
        return false;
    }
    const int tokens = in->ne[2];
    Lane lane{in, int(in->ne[0] * in->ne[1]), {}, true, {}};
    if (!take_head_norm(walk, lane, tokens)) {
        return false;
    }
    take_rotation(walk, lane);
    take_store(walk, lane, tokens);
    // A warp reads its heads before it writes them, so only an exact alias is safe.
    if ((overlap(lane.out, in) && (lane.out->data != in->data || lane.ops.cache_rows)) ||
        std::any_of(lane.inputs.begin(), lane.inputs.end(), [&](Tensor other) { return overlap(lane.out, other); })) {
        return walk.decline("the output overwrites an operand");
    }
    lane.ops.out = lane.out->data;
    plan = HeadsPlan{{data_of(in)}, {int(in->ne[1])}, {lane.ops}, tokens, lane.constant};
    return walk.seal({lane.out});
}

} // namespace flashrt
