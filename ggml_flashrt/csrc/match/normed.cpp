// qkv and lmhead: a norm and its projections.
//
// Architectures interleave Q, K and V in different orders, so each node is offered to every projection in turn.
#include <algorithm>

#include "match/heads.h"
#include "match/matchers.h"
#include "match/parts.h"

namespace flashrt {
namespace {

// Whether the logits follow from these rows, at most through a scale or a soft cap.
bool leads_to_output(Walk walk, Tensor rows) {
    while (rows && !(rows->flags & GGML_TENSOR_FLAG_OUTPUT)) {
        Tensor scaled = walk.take(GGML_OP_SCALE, rows);
        rows = scaled ? scaled : walk.take(GGML_UNARY_OP_TANH, rows);
    }
    return rows;
}

bool match_normed(Walk & walk, Plan & plan, bool is_head) {
    const auto norm = take_shifted_norm(walk);
    if (!norm) {
        return false;
    }
    NormedPlan normed{};
    normed.tokens = ggml_nrows(norm->in);
    normed.x = data_of(norm->in);
    normed.norm = norm->norm;
    normed.shift = norm->shift;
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
            grew = !is_head && walk.site().with_stage && extend_lanes(walk, lanes, products, normed.tokens);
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
        ops.head_size = head_size_of(lanes[i]);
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

bool match_lmhead(Walk & walk, Plan & plan) {
    return match_normed(walk, plan, true);
}

} // namespace flashrt
