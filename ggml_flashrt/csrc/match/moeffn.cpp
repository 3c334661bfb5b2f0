// moeffn, with its stage router: routed and shared experts, their weighted sum, and the residual.
#include "ggml-impl.h"
#include "kernels/matvec/matvec.h"
#include "match/matchers.h"
#include "match/router.h"

namespace flashrt {
namespace {

// Takes the chain that divides `hidden` by a factor that follows its amax. Returns the factor; `hidden` moves on.
Tensor take_rescale(Walk & walk, Tensor & hidden, Rescale & rescale) {
    Walk ahead = walk;
    Tensor value = hidden;
    const auto step = [&](ggml_op op) { return value = value ? ahead.take(op, value) : nullptr; };
    const auto unary = [&](ggml_unary_op op) {
        return value = step(GGML_OP_UNARY) && ggml_get_unary_op(value) == op ? value : nullptr;
    };

    unary(GGML_UNARY_OP_ABS);
    Tensor pool = step(GGML_OP_POOL_1D), to_ratio = step(GGML_OP_SCALE);
    step(GGML_OP_LOG);
    Tensor to_log2 = step(GGML_OP_SCALE);
    unary(GGML_UNARY_OP_CEIL);
    Tensor clamp = step(GGML_OP_CLAMP), to_exponent = step(GGML_OP_SCALE), factor = unary(GGML_UNARY_OP_EXP);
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
    if (factor && !down.scale_fused) {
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
    return sum && slots <= kMaxSlots && (!walk.site().exact || walk.stock_fuses(first, {sum})) ? sum : nullptr;
}

// Takes the shared expert and its ADD to `sum`, which moves on. The host may have moved its GLU up: that is `glu`.
std::optional<ProjectionPart> take_shared(Walk & walk, Tensor in, std::optional<GluPart> & glu, Tensor & sum) {
    Walk ahead = walk;
    const auto found = glu ? glu : take_glu(ahead, GGML_OP_MUL_MAT, in);
    const auto down = found ? take_lone_projection(ahead, GGML_OP_MUL_MAT, found->out) : std::nullopt;
    Tensor add = down ? ahead.take(GGML_OP_ADD) : nullptr;
    if (!add || other_operand(add, sum) != down->out || !ggml_are_same_shape(sum, down->out) || down->matrix.bias) {
        return {};
    }
    walk = ahead;
    glu = found;
    sum = add;
    return down;
}

// Stock's MMQ splits rows among SMs, which changes their sums, unless its tiles fill nine tenths of their waves. Nine
// waves do. It has a tile for 128 rows of each expert, and more for the pairs, of which a tile takes fewer than twice
// an expert's share.
bool stock_sums_rows_whole(const FfnPlan & ffn, const Device & device) {
    const int pairs = ffn.tokens * ffn.given.slots, experts = ffn.given.experts;
    const int columns = experts + pairs / std::clamp(2 * ceil_div(pairs, experts), 8, 128);
    return columns * ceil_div(std::min(ffn.routed[0].rows, ffn.routed[2].rows), 128) >= 9 * device.sm_count;
}

bool fits(const Walk & walk, const FfnPlan & ffn) {
    if (ffn.tokens > 1 && walk.site().exact && !stock_sums_rows_whole(ffn, walk.site().device)) {
        return walk.decline("the experts are so few or small that stock may split their rows");
    }
    if (ffn.tokens > 1 && walk.site().exact && (ffn.routed[0].bias || ffn.routed[1].bias)) {
        return walk.decline("the experts have biases");
    }
    if (ffn.tokens > 1) {
        return ffn.routed[2].rows % 4 == 0 || walk.decline("the output rows do not come in fours");
    }
    const one_token::MoeDownArgs down{nullptr, nullptr, ffn.gating.slots, ffn.routed[2], ffn.dense[2]};
    const one_token::RouterArgs router{{nullptr, ffn.routed[0].width, ffn.norm}, ffn.router};
    const Device & device = walk.site().device;
    const one_token::MoeGluShape glu(device, ffn.routed[0].width, ffn.dense[0].rows, ffn.routed[0].rows,
                                     ffn.gating.slots);
    return (glu.fits && std::max(down.shared_bytes(), router.shared_bytes()) <= device.shared_bytes) ||
           walk.decline("the experts' rows do not fit in shared memory");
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
    const bool routed_only = walk.site().exact && glu->gate.tokens > 1;
    auto shared_glu = routed_only ? std::nullopt : take_glu(walk, GGML_OP_MUL_MAT, in);
    Tensor factor = take_rescale(walk, hidden, ffn.rescale);
    const auto down = take_projection(walk, GGML_OP_MUL_MAT_ID, hidden);
    if (!down || down->in != hidden || down->ids != glu->gate.ids || down->matrix.bias) {
        return walk.decline("no plain NVFP4 down projection follows the experts' GLU");
    }
    Tensor sum = take_weighted_sum(walk, *down, factor, weights);
    if (!sum || !(router ? origin(weights) == router->weights : walk.precedes(weights))) {
        return walk.decline("the experts' sum is not one that stock fuses");
    }
    const auto shared_down = routed_only ? std::nullopt : take_shared(walk, in, shared_glu, sum);
    const MergePart merged = take_merge(walk, sum);

    ffn.tokens = down->tokens;
    ffn.given = down->given;
    ffn.routed[0] = glu->gate.matrix;
    ffn.routed[1] = glu->up.matrix;
    ffn.routed[2] = down->matrix;
    ffn.merge = merged.merge;
    ffn.constant = true; // routed weights are never read before the wait
    if (router) {
        ffn.x = data_of(router->norm.in);
        ffn.norm = router->norm.norm;
        ffn.router = router->matrix;
        ffn.gating = router->gating;
        ffn.constant = router->constant;
    } else {
        ffn.x = data_of(in);
        ffn.gating.experts = ffn.given.experts;
        ffn.gating.slots = ffn.given.slots;
        ffn.given_weights = data_of(weights);
    }
    if (shared_down) {
        ffn.dense[0] = shared_glu->gate.matrix;
        ffn.dense[1] = shared_glu->up.matrix;
        ffn.dense[2] = shared_down->matrix;
        ffn.constant &= shared_glu->gate.constant && shared_glu->up.constant && shared_down->constant;
    }
    plan = routed_only ? Plan(ExactExpertsPlan{ffn}) : Plan(ffn);
    return fits(walk, ffn) && walk.seal({merged.out});
}

} // namespace flashrt
