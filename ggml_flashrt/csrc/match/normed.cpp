// qkv, with its stage qkrope, and lmhead: a norm, its projections, and what follows them head by head. x_qkrope is that
// stage alone, for one projection.
//
// Architectures interleave Q, K and V in different orders, so each node is offered to every projection in turn.
#include <algorithm>
#include <cmath>

#include "ggml-impl.h"
#include "match/matchers.h"
#include "match/parts.h"
#include "match/stock_rules.h"

namespace flashrt {
namespace {

// A projection and the nodes taken after it so far.
struct Lane {
    Tensor out;
    int rows;
    HeadOps ops;
    bool constant;
    std::vector<Tensor> inputs; // read by the kernel that writes `out`
    int source = 0;             // among the window's products
};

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

// Offers the next node to each lane, and then to each product again, as where K also serves as V.
bool extend(Walk & walk, std::vector<Lane> & lanes, std::vector<Lane> products, int tokens) {
    const auto extends = [&](Lane & lane) { return extend(walk, lane, tokens); };
    if (std::any_of(lanes.begin(), lanes.end(), extends)) {
        return true;
    }
    const auto fork = lanes.size() < 3 ? std::find_if(products.begin(), products.end(), extends) : products.end();
    return fork != products.end() && (lanes.push_back(*fork), true);
}

// Any split into whole rotations and blocks serves a lane that has no heads of its own.
int copy_size(const Lane & lane) {
    const int unit = std::max<int>(lane.ops.rotation, ggml_blck_size(lane.ops.cache_type));
    int size = std::max(std::min(lane.rows, 128) / unit, 1) * unit;
    while (lane.rows % size) {
        size -= unit;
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

    std::vector<Lane> products, lanes;
    for (bool grew = true; grew;) {
        const auto part =
            lanes.size() < (is_head ? 1 : 3) ? take_lone_projection(walk, GGML_OP_MUL_MAT, norm->out) : std::nullopt;
        if (part) {
            if (part->tokens != normed.tokens ||
                (!lanes.empty() && !round_input_alike(part->matrix, normed.matrices[0]))) {
                return false;
            }
            normed.matrices[products.size()] = part->matrix;
            products.push_back({part->out, part->matrix.rows, {}, part->constant, {}, int(products.size())});
            lanes.push_back(products.back());
        } else {
            grew = !is_head && walk.site().with_stage && extend(walk, lanes, products, normed.tokens);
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
        ops.head_size = ops.head_size ? ops.head_size : copy_size(lanes[i]);
        normed.heads.heads[i] = lanes[i].rows / ops.head_size;
        normed.constant &= lanes[i].constant;
        normed.sources[i] = lanes[i].source;
        written.push_back(lanes[i].out);
    }
    // With heads, only a later kernel writes the lanes' outputs.
    std::vector<Tensor> first_written(written.begin(), written.end() - normed.has_heads * lanes.size());
    for (const Lane & product : products) {
        if (!std::count(written.begin(), written.end(), product.out) && walk.escapes(product.out)) {
            normed.products[product.source] = data_of(product.out);
            written.push_back(product.out);
            first_written.push_back(product.out);
        }
    }
    // The window writes its outputs together, and not in the order that the allocator planned for.
    for (Tensor out : written) {
        const auto hit = [&](Tensor other) { return other != out && overlap(out, other); };
        for (const Lane & lane : lanes) {
            if (std::any_of(written.begin(), written.end(), hit) ||
                std::any_of(lane.inputs.begin(), lane.inputs.end(), hit)) {
                return walk.decline("an output overwrites an operand or another output");
            }
        }
    }
    normed.overwrites_input = std::any_of(first_written.begin(), first_written.end(), [&](Tensor out) {
        return overlap(out, norm->in) || overlap(out, norm->weight);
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

bool match_lmhead(Walk & walk, Plan & plan) {
    return match_normed(walk, plan, true);
}

} // namespace flashrt
