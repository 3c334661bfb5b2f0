// qkv, with its stage qkrope, and lmhead: a norm, its projections, and what follows them head by head. x_qkrope is that
// stage alone, for one projection.
//
// Architectures interleave Q, K and V in different orders, so each node is offered to every projection in turn.
#include <algorithm>
#include <cmath>

#include "ggml-impl.h"
#include "match/matchers.h"
#include "match/parts.h"

namespace flashrt {
namespace {

// A projection and the nodes taken after it so far.
struct Lane {
    Tensor out;
    int rows;
    HeadOps ops;
    bool constant;
    std::vector<Tensor> inputs; // read by the kernel that writes `out`
};

bool is_heads(Tensor t, const Lane & lane, int tokens) {
    return t->ne[0] <= kMaxHeadSize && t->ne[0] * t->ne[1] == lane.rows && t->ne[2] == tokens && t->ne[3] == 1 &&
           (!lane.ops.head_size || lane.ops.head_size == t->ne[0]);
}

bool take_rope(Walk & walk, Lane & lane, int tokens) {
    Walk ahead = walk;
    Tensor node = lane.ops.rope.positions ? nullptr : ahead.take(GGML_OP_ROPE, lane.out);
    if (!node || !is_heads(node, lane, tokens)) {
        return false;
    }
    const auto real = [&](int i) { return ggml_get_op_params_f32(node, i); };
    const int dims = ggml_get_op_params_i32(node, 1), mode = ggml_get_op_params_i32(node, 2);
    const int offset = ggml_get_op_params_i32(node, 15);
    if ((mode != GGML_ROPE_TYPE_NORMAL && mode != GGML_ROPE_TYPE_NEOX) || dims % 2 || node->ne[0] % 2 || offset != 0) {
        return false;
    }
    Rope & rope = lane.ops.rope;
    rope = {data_of<int32_t>(node->src[1]),
            data_of(node->src[2]),
            dims,
            mode == GGML_ROPE_TYPE_NEOX,
            std::pow(real(5), -2.0f / dims),
            real(6),
            real(7),
            real(8)};
    ggml_rope_yarn_corr_dims(dims, ggml_get_op_params_i32(node, 4), real(5), real(9), real(10),
                             ggml_rope_get_truncate(node), rope.ramp);
    lane.ops.head_size = node->ne[0];
    lane.out = node;
    lane.inputs.insert(lane.inputs.end(), {node->src[1], node->src[2]});
    walk = ahead;
    return true;
}

bool take_store(Walk & walk, Lane & lane, int tokens) {
    Tensor node = walk.peek(GGML_OP_SET_ROWS);
    if (!node || origin(node->src[0]) != lane.out || !walk.site().stores_to(node->type) || node->ne[0] != lane.rows ||
        node->nb[0] != ggml_type_size(node->type) || node->ne[2] * node->ne[3] != 1) {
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

bool take_head_norm(Walk & walk, Lane & lane, int tokens) {
    Walk ahead = walk;
    const auto norm = lane.ops.head_size ? std::nullopt : take_norm(ahead, lane.out);
    // Stock would fuse a following ADD, with one rounding less.
    if (!norm || !is_heads(norm->out, lane, tokens) || ahead.peek(GGML_OP_ADD)) {
        return false;
    }
    Lane next = lane;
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
        next.ops.fused = walk.exact() && adjacent &&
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
           (take_head_norm(walk, lane, tokens) || take_rope(walk, lane, tokens) || take_store(walk, lane, tokens));
}

// Any split serves a lane that is only copied.
int copy_size(int rows) {
    int size = std::min(rows, 128);
    while (rows % size) {
        --size;
    }
    return size;
}

// Whether the logits follow from these rows, at most through a scale or a soft cap.
bool leads_to_output(Walk walk, Tensor rows) {
    while (rows && !(rows->flags & GGML_TENSOR_FLAG_OUTPUT)) {
        Tensor scaled = walk.take(GGML_OP_SCALE, rows);
        rows = scaled ? scaled : walk.take(GGML_UNARY_OP_TANH, rows);
    }
    return rows;
}

bool match_normed(Walk & walk, Plan & plan, bool is_head) {
    const auto norm = take_norm(walk);
    if (!norm) {
        return false;
    }
    NormedPlan normed{};
    normed.tokens = ggml_nrows(norm->in);
    normed.x = data_of(norm->in);
    normed.norm = norm->norm;
    normed.constant = is_constant(norm->weight);

    std::vector<Lane> lanes;
    for (bool grew = true; grew;) {
        const auto part =
            lanes.size() < (is_head ? 1 : 3) ? take_lone_projection(walk, GGML_OP_MUL_MAT, norm->out) : std::nullopt;
        if (part) {
            if (part->tokens != normed.tokens ||
                (!lanes.empty() && !round_input_alike(part->matrix, normed.matrices[0]))) {
                return false;
            }
            normed.matrices[lanes.size()] = part->matrix;
            lanes.push_back({part->out, part->matrix.rows, {}, part->constant, {}});
        } else {
            grew = !is_head && walk.site().with_stage && std::any_of(lanes.begin(), lanes.end(), [&](Lane & lane) {
                return extend(walk, lane, normed.tokens);
            });
            normed.has_heads |= grew;
        }
    }
    if (lanes.empty() || is_head != leads_to_output(walk, lanes[0].out)) {
        return false;
    }

    std::vector<Tensor> written;
    if (walk.escapes(norm->out)) {
        if (overlap(norm->out, norm->in) && norm->out->data != norm->in->data) {
            return walk.decline("the normed rows overwrite other rows of the input");
        }
        normed.normed = data_of(norm->out);
        written.push_back(norm->out);
    }
    for (size_t i = 0; i < lanes.size(); ++i) {
        HeadOps & ops = normed.heads.ops[i] = lanes[i].ops;
        ops.out = lanes[i].out->data;
        ops.head_size = ops.head_size ? ops.head_size : copy_size(lanes[i].rows);
        normed.heads.heads[i] = lanes[i].rows / ops.head_size;
        normed.constant &= lanes[i].constant;
        written.push_back(lanes[i].out);
    }
    // The window writes its outputs together, and not in the order that the allocator planned for.
    for (Tensor out : written) {
        const auto hit = [&](Tensor other) { return other != out && overlap(out, other); };
        for (const Lane & lane : lanes) {
            if (hit(lane.out) || std::any_of(lane.inputs.begin(), lane.inputs.end(), hit)) {
                return walk.decline("an output overwrites an operand or another output");
            }
        }
    }
    // With heads, only a later kernel writes the projections' outputs.
    normed.overwrites_input = std::any_of(written.begin(), written.end(), [&](Tensor out) {
        return (out == norm->out || !normed.has_heads) && (overlap(out, norm->in) || overlap(out, norm->weight));
    });
    normed.heads.tokens = normed.tokens;
    normed.heads.constant = normed.constant;
    plan = normed;
    return walk.seal(written);
}

} // namespace

bool match_qkv(Walk & walk, Plan & plan) {
    return match_normed(walk, plan, false);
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

bool match_lmhead(Walk & walk, Plan & plan) {
    return match_normed(walk, plan, true);
}

} // namespace flashrt
