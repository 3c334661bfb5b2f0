#include "match/router.h"

#include <cmath>

#include "ggml-impl.h"

namespace flashrt {

static Tensor take_probabilities(Walk & walk, Tensor logits, Gating & gating) {
    if (Tensor unary = walk.take(GGML_OP_UNARY, logits)) {
        gating.sigmoid = true;
        return ggml_get_unary_op(unary) == GGML_UNARY_OP_SIGMOID ? unary : nullptr;
    }
    Tensor softmax = walk.take(GGML_OP_SOFT_MAX, logits);
    const bool plain = softmax && !softmax->src[1] && !softmax->src[2] && ggml_get_op_params_f32(softmax, 0) == 1.0f &&
                       ggml_get_op_params_f32(softmax, 1) == 0.0f;
    return plain ? softmax : nullptr;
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

// The counts that stock's fused top-k is compiled for. With any other it sorts, and rounds otherwise.
static bool stock_has_top_k(int experts) {
    return (experts & (experts - 1)) == 0 || experts == 288 || experts == 384;
}

std::optional<RouterPart> take_router(Walk & walk) {
    Walk ahead = walk;
    const auto norm = take_norm(ahead);
    Tensor logits = norm ? ahead.take(GGML_OP_MUL_MAT) : nullptr;
    if (!logits || logits->src[1] != norm->out || !ggml_is_matrix(logits) || !walk.takes_tokens(logits->ne[1])) {
        return {};
    }
    Tensor matrix = logits->src[0];
    const int first = ahead.next();
    Gating gating;
    Tensor probabilities = take_probabilities(ahead, logits, gating);
    if (!probabilities) {
        return {};
    }
    gating.experts = logits->ne[0];
    Tensor biased = ahead.take(GGML_OP_ADD, probabilities);
    Tensor bias = biased ? biased->src[1] : nullptr;
    Tensor order = ahead.peek(GGML_OP_ARGSORT);
    if (!order || order->src[0] != (biased ? biased : probabilities) ||
        ggml_get_op_params_i32(order, 0) != GGML_SORT_ORDER_DESC || (bias && !is_row(bias, gating.experts))) {
        return {};
    }
    ahead.advance();
    Tensor weights = ahead.take(GGML_OP_GET_ROWS, probabilities);
    Tensor ids = weights ? weights->src[1] : nullptr;
    if (!ids || ids->op != GGML_OP_VIEW || ids->src[0] != order || ids->data != order->data ||
        ids->nb[1] != order->nb[1] || weights->ne[0] != 1) {
        return {};
    }
    gating.slots = ids->ne[0];
    gating.bias = data_of(bias);
    weights = take_normalization(ahead, weights, gating);
    if (Tensor scale = ahead.take(GGML_OP_SCALE, weights)) {
        if (affine_of(scale).offset != 0.0f) {
            return {};
        }
        gating.factor = affine_of(scale).factor;
        weights = scale;
    } else if (gating.normalize) {
        ahead.advance_over_view(); // stock's fusion ends with the RESHAPE of the quotient
    }

    if ((matrix->type != GGML_TYPE_F32 && matrix->type != GGML_TYPE_BF16) || !ggml_is_contiguous(matrix) ||
        !is_aligned(matrix) || !ggml_is_matrix(matrix) || gating.experts > kMaxExperts ||
        ggml_get_op_params_i32(logits, 1) != GGML_HINT_NONE) {
        walk.decline("the router is not an F32 or BF16 matrix of at most 512 rows");
        return {};
    }
    if (walk.site().exact &&
        !(stock_has_top_k(gating.experts) && ahead.stock_fuses(first, {ids, ahead.last_node()}, logits))) {
        walk.decline("stock does not fuse this top-k, and rounds otherwise");
        return {};
    }
    walk = ahead;
    return RouterPart{*norm,   {matrix->data, matrix->type == GGML_TYPE_BF16},
                      gating,  ids,
                      weights, is_constant(norm->weight) && is_constant(matrix) && is_constant(bias)};
}

} // namespace flashrt
