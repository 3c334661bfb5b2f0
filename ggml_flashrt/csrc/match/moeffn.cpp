// moeffn, with its stage router: routed and shared experts, their weighted sum, and the residual.
#include "ggml-impl.h"
#include "match/matchers.h"
#include "match/router.h"
#include "match/state.h"
#include "match/stock_rules.h"

namespace flashrt {
namespace {

// Takes the chain that divides `hidden` by a factor that follows its amax. Returns the factor; `hidden` moves on.
Tensor take_rescale(Walk & walk, Tensor & hidden, Rescale & rescale) {
    Walk ahead = walk;
    Tensor value = hidden;
    const auto step = [&](auto op) { return value = value ? ahead.take(op, value) : nullptr; };

    step(GGML_UNARY_OP_ABS);
    Tensor pool = step(GGML_OP_POOL_1D), to_ratio = step(GGML_OP_SCALE);
    step(GGML_OP_LOG);
    Tensor to_log2 = step(GGML_OP_SCALE);
    step(GGML_UNARY_OP_CEIL);
    Tensor clamp = step(GGML_OP_CLAMP), to_exponent = step(GGML_OP_SCALE), factor = step(GGML_UNARY_OP_EXP);
    Tensor quotient = factor ? ahead.take(GGML_OP_DIV, hidden) : nullptr;
    if (!quotient || quotient->src[0] != hidden || quotient->src[1] != factor || factor->ne[0] != 1 ||
        ggml_nelements(factor) != ggml_nrows(hidden) || ggml_get_op_params_i32(pool, 0) != GGML_OP_POOL_MAX ||
        ggml_get_op_params_i32(pool, 1) != hidden->ne[0] || ggml_get_op_params_i32(pool, 3) != 0) {
        return nullptr;
    }
    const Rescale found{true,
                        affine_of(to_ratio),
                        affine_of(to_log2),
                        affine_of(to_exponent),
                        ggml_get_op_params_f32(clamp, 0),
                        ggml_get_op_params_f32(clamp, 1)};
    // The kernels count on a factor that is 1 for small rows and grows with amax.
    if (!(found.to_ratio.factor > 0 && found.to_log2.factor > 0 && found.least == 0 && found.to_exponent.offset == 0)) {
        return nullptr;
    }
    walk = ahead;
    hidden = quotient;
    rescale = found;
    return factor;
}

// Takes experts * factor * weights and the sum over slots. Returns the sum, and sets `weights`.
Tensor take_weighted_sum(Walk & walk, const ProjectionPart & down, Tensor factor, Tensor & weights) {
    // Stock's fused sum takes one factor before the weights: the rescale's, or a scale that the product left to it.
    if ((factor || down.matrix.bias) && !down.scale_fused) {
        return nullptr;
    }
    const int first = down.scale_fused ? walk.next() : walk.last();
    Tensor experts = down.out;
    const int slots = experts->ne[1];
    if (factor) {
        experts = walk.take(GGML_OP_MUL, experts);
        if (!experts || experts->src[1] != factor) {
            return nullptr;
        }
    }
    Tensor weighted = walk.take(GGML_OP_MUL, experts);
    weights = weighted ? weighted->src[1] : nullptr;
    if (!is_floats(weights, ggml_nrows(experts)) || weights->ne[1] != slots || weighted->src[0] != experts) {
        return nullptr;
    }
    const auto is_slot = [&](Tensor t, int slot) {
        return t->op == GGML_OP_VIEW && t->src[0] == weighted &&
               t->data == data_of<char>(weighted) + slot * weighted->nb[1] && t->ne[0] == weighted->ne[0] &&
               t->ne[1] == weighted->ne[2] && t->nb[1] == weighted->nb[2] && ggml_is_matrix(t);
    };
    Tensor sum = nullptr;
    for (int slot = 1; slot < slots; ++slot) {
        Tensor add = walk.take(GGML_OP_ADD);
        if (!add || !(sum ? add->src[0] == sum : is_slot(add->src[0], 0)) || !is_slot(add->src[1], slot)) {
            return nullptr;
        }
        sum = add;
    }
    return sum && slots <= kMaxSlots && (!walk.exact() || walk.stock_fuses(first, {sum})) ? sum : nullptr;
}

// Takes `out` times the sigmoid of one more logit of the router's input, and returns that logit's weights.
Tensor take_shared_gate(Walk & walk, const RouterPart & router, Tensor & out) {
    Walk ahead = walk;
    Tensor logit = ahead.take(GGML_OP_MUL_MAT), weight = logit ? logit->src[0] : nullptr;
    Tensor sigmoid = logit ? ahead.take(GGML_UNARY_OP_SIGMOID, logit) : nullptr;
    Tensor mul = sigmoid ? ahead.take(GGML_OP_MUL, out) : nullptr;
    if (!mul || mul->src[0] != out || mul->src[1] != sigmoid || logit->src[1] != router.norm.out ||
        !ggml_are_same_shape(sigmoid, logit) || router.router.norm_weight ||
        weight->type != router.router.weights.format || ggml_nrows(weight) != 1 || !ggml_is_contiguous(weight) ||
        !is_aligned(weight)) {
        return nullptr;
    }
    walk = ahead;
    out = mul;
    return weight;
}

// Takes the gather of a later layer's state, which the host may put before the shared expert. It runs last.
Tensor take_aside(Walk & walk, Gather & aside, std::vector<Tensor> & written) {
    Walk ahead = walk;
    StateRows rows;
    Tensor sources = nullptr, node = take_gather(ahead, rows, sources, written);
    if (!node || sources->op != GGML_OP_NONE) {
        return nullptr;
    }
    aside = {*gather_of(node), data_of(node), int(ggml_nelements(node)), rows.zeroed};
    written.push_back(node);
    walk = ahead;
    return node;
}

// Takes the shared expert and its ADD to `sum`, which moves on. The host may have moved its GLU up: that is `glu`.
void take_shared(Walk & walk, Tensor in, const std::optional<RouterPart> & router, std::optional<GluPart> glu,
                 Tensor & sum, FfnPlan & ffn) {
    Walk ahead = walk;
    glu = glu ? glu : take_glu(ahead, GGML_OP_MUL_MAT, in);
    const auto down = glu ? take_lone_projection(ahead, GGML_OP_MUL_MAT, glu->out) : std::nullopt;
    Tensor out = down ? down->out : nullptr, gate = down && router ? take_shared_gate(ahead, *router, out) : nullptr;
    Tensor add = down ? ahead.take(GGML_OP_ADD) : nullptr;
    if (!add || other_operand(add, sum) != out || !ggml_are_same_shape(sum, out) ||
        !(glu->activation == ffn.activation)) {
        return;
    }
    ffn.dense[0] = glu->gate.matrix;
    ffn.dense[1] = glu->up;
    ffn.dense[2] = down->matrix;
    ffn.router.shared_gate = data_of<uint8_t>(gate);
    ffn.constant &= glu->constant && down->constant && is_constant(gate);
    walk = ahead;
    sum = add;
}

} // namespace

bool match_moeffn(Walk & walk, Plan & plan) {
    const auto router = walk.site().with_stage ? take_router(walk) : std::nullopt;
    const auto glu = take_glu(walk, GGML_OP_MUL_MAT_ID, router ? router->norm.out : nullptr);
    if (!glu || glu->gate.in->ne[1] != 1 ||
        (router && (glu->gate.ids != router->ids || glu->gate.given.experts != router->gating.experts))) {
        return false;
    }
    FfnPlan ffn{};
    Tensor in = glu->gate.in, hidden = glu->out, weights = nullptr;
    // Stock splits the rows of a dense product for many tokens, so its bits need its own kernel.
    const bool routed_only = walk.exact() && glu->gate.tokens > 1;
    const auto shared_glu = routed_only ? std::nullopt : take_glu(walk, GGML_OP_MUL_MAT, in);
    Tensor factor = take_rescale(walk, hidden, ffn.rescale);
    const auto down = take_projection(walk, GGML_OP_MUL_MAT_ID, hidden);
    // The rescale would not cancel around a bias.
    if (!down || down->in != hidden || down->ids != glu->gate.ids || (factor && down->matrix.bias)) {
        return walk.decline("no down projection that we take follows the experts' activation");
    }
    Tensor sum = take_weighted_sum(walk, *down, factor, weights);
    if (!sum || !(router ? origin(weights) == router->weights : walk.precedes(weights))) {
        return walk.decline("the experts' sum is not one that stock fuses");
    }

    ffn.tokens = down->tokens;
    ffn.given = down->given;
    ffn.routed[0] = glu->gate.matrix;
    ffn.routed[1] = glu->up;
    ffn.routed[2] = down->matrix;
    ffn.activation = glu->activation;
    ffn.constant = true; // routed weights are never read before the first kernel's wait
    if (router) {
        ffn.x = data_of(router->norm.in);
        ffn.norm = router->norm.norm;
        ffn.router = router->router;
        ffn.gating = router->gating;
        ffn.constant = router->constant;
    } else {
        ffn.x = data_of(in);
        ffn.gating.experts = ffn.given.experts;
        ffn.gating.slots = ffn.given.slots;
        ffn.given_weights = data_of(weights);
    }
    Tensor aside = nullptr;
    std::vector<Tensor> written;
    if (!routed_only) {
        Walk ahead = walk;
        Gather gather;
        Tensor gathered = take_aside(ahead, gather, written), routed_sum = sum;
        if (take_shared(ahead, in, router, shared_glu, sum, ffn); sum != routed_sum) {
            walk = ahead;
            aside = gathered;
            ffn.aside = gather;
        }
    } else if (!stock_sums_rows_whole(ffn, walk.site().device)) {
        return walk.decline("the experts are so few or small that stock may split their rows");
    }
    const MergePart merged = take_merge(walk, sum);
    ffn.merge = merged.merge;

    // The first kernel writes the normed rows, if other nodes read them too.
    const NormPart norm = router.value_or(RouterPart{}).norm;
    Tensor normed = norm.out && walk.escapes(norm.out) ? norm.out : nullptr;
    if (overlap(normed, norm.in) || overlap(normed, merged.out) || overlap(normed, merged.residual)) {
        return walk.decline("the normed rows overwrite an operand or the output");
    }
    for (Tensor out : {merged.out, normed}) {
        if (aside && (overlap(aside->src[1], out) || overlap(aside, out))) {
            return walk.decline("an output overwrites a gather or its indices");
        }
    }
    ffn.normed = data_of(normed);
    plan = ffn;
    written.insert(written.end(), {merged.out, normed});
    return walk.seal(written);
}

} // namespace flashrt
