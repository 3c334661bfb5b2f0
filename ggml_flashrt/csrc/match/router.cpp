#include "match/router.h"

#include <cmath>

#include "ggml-impl.h"
#include "match/stock_rules.h"

namespace flashrt {

static Tensor take_softmax(Walk & walk, Tensor source) {
    Tensor softmax = walk.take(GGML_OP_SOFT_MAX, source);
    const bool plain = softmax && !softmax->src[1] && !softmax->src[2] && ggml_get_op_params_f32(softmax, 0) == 1.0f &&
                       ggml_get_op_params_f32(softmax, 1) == 0.0f;
    return plain ? softmax : nullptr;
}

static Tensor take_scores(Walk & walk, Tensor logits, Gating & gating) {
    if (walk.peek(GGML_OP_ARGSORT)) {
        gating.score = Gating::softmax_of_chosen;
        return logits;
    }
    Tensor sigmoid = walk.take(GGML_UNARY_OP_SIGMOID, logits);
    gating.score = sigmoid ? Gating::sigmoid : Gating::softmax;
    return sigmoid ? sigmoid : take_softmax(walk, logits);
}

// Takes weights / max(sum of weights, least), and returns the quotient.
static Tensor take_normalization(Walk & walk, Tensor weights, Gating & gating) {
    Walk ahead = walk;
    Tensor sum = ahead.take(GGML_OP_SUM_ROWS, weights);
    Tensor clamp = sum ? ahead.take(GGML_OP_CLAMP, sum) : nullptr;
    Tensor div = clamp ? ahead.take(GGML_OP_DIV, weights) : nullptr;
    if (!div || div->src[1] != clamp || sum->src[0]->ne[0] != gating.slots || div->ne[0] != gating.slots ||
        ggml_get_op_params_f32(clamp, 1) != INFINITY) {
        return weights;
    }
    gating.normalize = true;
    gating.least_sum = ggml_get_op_params_f32(clamp, 0);
    walk = ahead;
    return div;
}

// Takes the choice of experts by their scores, and returns the chosen scores.
static Tensor take_top_k(Walk & walk, Tensor scores, Gating & gating, Tensor & bias) {
    Tensor biased = walk.take(GGML_OP_ADD, scores), order = walk.peek(GGML_OP_ARGSORT);
    bias = biased ? biased->src[1] : nullptr;
    if (!order || order->src[0] != (biased ? biased : scores) ||
        ggml_get_op_params_i32(order, 0) != GGML_SORT_ORDER_DESC || (bias && !is_row(bias, gating.experts))) {
        return nullptr;
    }
    walk.advance();
    Tensor chosen = walk.take(GGML_OP_GET_ROWS, scores), ids = chosen ? chosen->src[1] : nullptr;
    if (!ids || ids->op != GGML_OP_VIEW || ids->src[0] != order || ids->data != order->data ||
        ids->nb[1] != order->nb[1] || chosen->ne[0] != 1) {
        return nullptr;
    }
    gating.slots = ids->ne[0];
    gating.bias = data_of(bias);
    return chosen;
}

// Takes what makes weights of the chosen scores, up to the node that ends stock's fusion.
static Tensor take_weights(Walk & walk, Tensor chosen, Gating & gating) {
    if (gating.score == Gating::softmax_of_chosen) {
        Tensor softmax = take_softmax(walk, chosen);
        walk.advance_over_view();
        return softmax && softmax->ne[0] == gating.slots ? softmax : nullptr;
    }
    Tensor weights = take_normalization(walk, chosen, gating);
    if (Tensor scale = walk.take(GGML_OP_SCALE, weights)) {
        gating.factor = affine_of(scale).factor;
        return affine_of(scale).offset == 0.0f ? scale : nullptr;
    }
    if (gating.normalize) {
        walk.advance_over_view();
    }
    return weights;
}

std::optional<RouterPart> take_router(Walk & walk) {
    Walk ahead = walk;
    const auto norm = take_norm(ahead, nullptr, true);
    Tensor product = norm ? ahead.take(GGML_OP_MUL_MAT) : nullptr, logits = product;
    if (!product || product->src[1] != norm->out || !ggml_is_matrix(product) || !walk.takes_tokens(product->ne[1])) {
        return {};
    }
    Tensor matrix = product->src[0], logit_bias = take_bias(ahead, product, logits), bias = nullptr;
    const int first = ahead.next();
    RouterPart part{*norm, {weights_of(matrix)}, {int(product->ne[0])}};
    Tensor scores = take_scores(ahead, logits, part.gating);
    Tensor chosen = scores ? take_top_k(ahead, scores, part.gating, bias) : nullptr;
    part.weights = chosen ? take_weights(ahead, chosen, part.gating) : nullptr;
    if (!part.weights) {
        return {};
    }
    part.ids = chosen->src[1];
    part.router.weights.bias = data_of(logit_bias);

    if ((matrix->type != GGML_TYPE_F32 && matrix->type != GGML_TYPE_BF16) || !ggml_is_contiguous(matrix) ||
        !is_aligned(matrix) || !ggml_is_matrix(matrix) || part.gating.experts > kMaxExperts || is_rotation(product)) {
        walk.decline("the router is not an F32 or BF16 matrix of at most 512 rows");
        return {};
    }
    const bool sorts_first = part.gating.score == Gating::softmax_of_chosen;
    const bool fused = ahead.stock_fuses(first, {part.ids, ahead.last_node()}, logits) &&
                       (!sorts_first || walk.site().graph->nodes[first - 1] == chosen->src[0]);
    part.gating.sorts = walk.exact() && !fused && sorts_first && part.gating.experts <= 32;
    if (walk.exact() && !(stock_has_top_k(part.gating.experts) && (fused || part.gating.sorts))) {
        walk.decline("stock does not fuse this top-k, and rounds otherwise");
        return {};
    }
    // The experts may have a norm of their own.
    if (const auto own = take_norm(ahead, norm->in)) {
        if (own->in != norm->in || own->norm.eps != norm->norm.eps) {
            return {};
        }
        part.norm = *own;
        part.router.norm_weight = norm->norm.weight;
        part.router.gain = norm->gain;
    } else if (norm->gain != 1.0f) {
        return {};
    }
    part.constant = is_constant(norm->weight) && is_constant(part.norm.weight) && is_constant(matrix) &&
                    is_constant(bias) && is_constant(logit_bias);
    walk = ahead;
    return part;
}

} // namespace flashrt
