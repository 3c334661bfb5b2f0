#include "match/parts.h"

#include <climits>

#include "ggml-impl.h"
#include "match/stock_rules.h"

namespace flashrt {

Affine affine_of(Tensor scale) {
    return {ggml_get_op_params_f32(scale, 0), ggml_get_op_params_f32(scale, 1)};
}

static std::optional<NormPart> take_weighted(Walk & walk, ggml_op op, Tensor source, bool may_scale) {
    Walk ahead = walk;
    Tensor norm = ahead.take(op, source);
    Tensor scale = norm && may_scale ? ahead.take(GGML_OP_SCALE, norm) : nullptr, scaled = scale ? scale : norm;
    Tensor mul = norm ? ahead.take(GGML_OP_MUL, scaled) : nullptr;
    if (!mul || mul->src[0] != scaled || (scale && affine_of(scale).offset != 0.0f)) {
        return {};
    }
    Tensor in = norm->src[0], weight = mul->src[1];
    if (!stock_norms_by_quads(in) || !is_row(weight, in->ne[0]) || !is_aligned(weight)) {
        return {};
    }
    walk = ahead;
    return NormPart{
        in, weight, mul, {data_of(weight), ggml_get_op_params_f32(norm, 0)}, scale ? affine_of(scale).factor : 1.0f};
}

std::optional<NormPart> take_strided_norm(Walk & walk, Tensor source, bool may_scale) {
    return take_weighted(walk, GGML_OP_RMS_NORM, source, may_scale);
}

std::optional<NormPart> take_norm(Walk & walk, Tensor source, bool may_scale) {
    Tensor norm = walk.peek(GGML_OP_RMS_NORM);
    return norm && ggml_is_contiguous(norm->src[0]) ? take_strided_norm(walk, source, may_scale) : std::nullopt;
}

std::optional<NormPart> take_shifted_norm(Walk & walk) {
    const bool centers = walk.peek(GGML_OP_NORM);
    if (walk.exact() || !(centers || walk.peek(GGML_OP_RMS_NORM))) {
        return take_norm(walk);
    }
    Walk ahead = walk;
    auto part = ggml_is_contiguous(walk.peek()->src[0])
                    ? take_weighted(ahead, centers ? GGML_OP_NORM : GGML_OP_RMS_NORM, nullptr, false)
                    : std::nullopt;
    if (!part) {
        return {};
    }
    part->shift.centers = centers;
    walk = ahead;
    Tensor add = ahead.take(GGML_OP_ADD, part->out), bias = add ? add->src[1] : nullptr;
    if (is_row(bias, part->in->ne[0]) && is_aligned(bias) && is_constant(bias) && add->src[0] == part->out) {
        part->shift.bias = data_of(bias);
        part->out = add;
        walk = ahead;
    }
    return part;
}

int rotation_size(Tensor node) {
    Tensor in = node->src[1];
    const int size = node->ne[0];
    const bool suits = is_rotation(node) && node->src[0]->type == GGML_TYPE_F32 && ggml_are_same_shape(in, node) &&
                       is_floats(in, ggml_nelements(node));
    return suits && size >= 64 && size <= 512 && (size & (size - 1)) == 0 ? size : 0;
}

std::optional<RowOperand> gather_of(Tensor node) {
    Tensor table = node->src[0], picks = node->src[1];
    if (table->type != GGML_TYPE_F32 || !ggml_is_matrix(table) || table->nb[0] != sizeof(float) || table->nb[1] % 16 ||
        table->ne[0] % 4 || !is_aligned(table) || !ggml_is_vector(picks) || !ggml_is_contiguous(picks) ||
        ggml_nelements(node) > INT_MAX) {
        return {};
    }
    return RowOperand{data_of(table), int(table->ne[0]), int(table->nb[1] / sizeof(float)), false,
                      data_of<int32_t>(picks)};
}

Weights weights_of(Tensor weight) {
    return {data_of<uint8_t>(weight), nullptr,      nullptr,           int(weight->ne[0]),
            int(weight->ne[1]),       weight->type, int(weight->nb[1])};
}

static bool is_plain_product(Tensor product) {
    Tensor weight = product->src[0], in = product->src[1], ids = product->src[2];
    if (!ggml_is_contiguous(weight) || !is_aligned(weight) || weight->ne[3] != 1 || ggml_nrows(weight) > INT_MAX ||
        !is_floats(in, ggml_nelements(in)) || !is_aligned(in) || in->ne[3] != 1) {
        return false;
    }
    if (product->op == GGML_OP_MUL_MAT) {
        return weight->ne[2] == 1 && in->ne[2] == 1;
    }
    return ids->nb[0] == sizeof(int32_t) && (in->ne[1] == 1 || in->ne[1] == ids->ne[0]);
}

// Takes the nodes that multiply `out` by its matrix's scale, and returns that scale.
static Tensor take_scale(Walk & walk, Tensor & out) {
    Walk ahead = walk;
    Tensor ids = out->src[2], scale = nullptr, factor = nullptr;
    if (ids) {
        Tensor repeat = ahead.take(GGML_OP_REPEAT);
        factor = repeat ? ahead.take(GGML_OP_GET_ROWS, repeat) : nullptr;
        if (!factor || factor->src[1] != ids || factor->ne[0] != 1 || repeat->ne[1] != out->src[0]->ne[2] ||
            repeat->src[0]->ne[1] != repeat->ne[1]) {
            return nullptr;
        }
        scale = origin(repeat->src[0]);
    }
    Tensor mul = ahead.take(GGML_OP_MUL, out);
    if (!mul || mul->src[0] != out || (ids && mul->src[1] != factor)) {
        return nullptr;
    }
    scale = ids ? scale : mul->src[1];
    if (!is_floats(scale, out->src[0]->ne[2])) {
        return nullptr;
    }
    walk = ahead;
    out = mul;
    return scale;
}

Tensor take_bias(Walk & walk, Tensor product, Tensor & out) {
    Walk ahead = walk;
    Tensor ids = product->src[2];
    Tensor add = ahead.take(ids ? GGML_OP_ADD_ID : GGML_OP_ADD, out);
    if (!add || add->src[0] != out || add->src[2] != ids) {
        return nullptr;
    }
    Tensor bias = add->src[1];
    if (bias->op != GGML_OP_NONE || has_usage(bias, GGML_BACKEND_BUFFER_USAGE_COMPUTE) ||
        (bias->flags & GGML_TENSOR_FLAG_INPUT) || bias->ne[0] != out->ne[0] ||
        !is_floats(bias, ggml_nrows(product->src[0]))) {
        return nullptr;
    }
    walk = ahead;
    out = add;
    return bias;
}

static const Fp8Product * find_fp8(const Site & site, Tensor product) {
    Tensor weight = product->src[0];
    const bool suits = product->op == GGML_OP_MUL_MAT && site.device.wgmma && product->ne[1] >= site.least_fp8_tokens &&
                       is_constant(weight) && weight->ne[1] % 4 == 0;
    return suits && site.fp8_of && site.level != Level::exact ? site.fp8_of(weight) : nullptr;
}

bool round_input_alike(const Weights & one, const Weights & other) {
    return one.fp8_input().inverse == other.fp8_input().inverse;
}

std::optional<ProjectionPart> take_projection(Walk & walk, ggml_op op, Tensor source, bool is_small) {
    Walk ahead = walk;
    Tensor product = ahead.take(op);
    if (!product || (source && origin(product->src[1]) != origin(source)) || !walk.takes_tokens(tokens_of(product))) {
        return {};
    }
    Tensor weight = product->src[0], ids = product->src[2], out = product;
    // Floats that are not the model's are a cache or a rotation.
    if ((!ggml_is_quantized(weight->type) && !is_constant(weight)) || is_rotation(product)) {
        return {};
    }
    if (!is_plain_product(product)) {
        walk.decline("an operand is strided, broadcast or misaligned");
        return {};
    }
    const Site & site = walk.site();
    const int tokens = tokens_of(product);
    Weights weights = weights_of(weight);
    weights.fp8 = find_fp8(site, product);
    weights.half_sums = weight->type == GGML_TYPE_F16;
    if (site.fp8 != (weights.fp8 != nullptr)) {
        return {};
    }
    const char * reason = is_small && weight->type == GGML_TYPE_F32
                              ? site.product_refusal(weights, 1, Level::exact, site.device)
                              : site.product_refusal(weights, tokens, site.level, site.device);
    if (reason || (walk.exact() && tokens == 1 && (reason = stock_leaves_vector_order(product, site.device)))) {
        walk.decline(reason);
        return {};
    }
    Tensor scale = take_scale(ahead, out);
    const bool scale_fused =
        !scale || !walk.exact() || (stock_fuses_scale(weight) && ahead.stock_fuses(walk.next(), {out}));
    Tensor bias = take_bias(ahead, product, out);
    weights.scale = data_of(scale);
    weights.bias = data_of(bias);
    walk = ahead;
    return ProjectionPart{
        product,
        product->src[1],
        ids,
        out,
        weights,
        ids ? GivenIds{data_of<int32_t>(ids), int(ids->nb[1] / sizeof(int32_t)), int(ids->ne[0]), int(weight->ne[2])}
            : GivenIds{},
        tokens,
        is_constant(weight) && is_constant(scale) && is_constant(bias),
        scale_fused};
}

std::optional<ProjectionPart> take_lone_projection(Walk & walk, ggml_op op, Tensor source, bool is_small) {
    Walk ahead = walk;
    const auto part = take_projection(ahead, op, source, is_small);
    if (!part) {
        return {};
    }
    Walk beyond = ahead;
    const bool gates = walk.exact() && take_projection(beyond, op, part->in) && beyond.peek(GGML_OP_GLU);
    // An expert's scale that stock leaves out of the product may open its weighted sum.
    const bool opens_sum = part->ids && ahead.peek(GGML_OP_MUL);
    if (gates || (!part->scale_fused && (opens_sum || stock_fuses_scale(part->product->src[0])))) {
        walk.decline("stock fuses this product with what follows, and rounds otherwise");
        return {};
    }
    walk = ahead;
    return part;
}

static Activation activation_of(Tensor glu) {
    switch (ggml_get_op_params_i32(glu, 1) ? GGML_GLU_OP_COUNT : ggml_get_glu_op(glu)) {
    case GGML_GLU_OP_SWIGLU:
        return {Activation::swiglu};
    case GGML_GLU_OP_GEGLU:
        return {Activation::geglu};
    case GGML_GLU_OP_SWIGLU_OAI:
        return {Activation::clamped_swiglu, ggml_get_op_params_f32(glu, 2), ggml_get_op_params_f32(glu, 3)};
    default:
        return {};
    }
}

static std::optional<GluPart> take_gated(Walk & walk, int first, const ProjectionPart & gate) {
    const auto up = take_projection(walk, gate.product->op, gate.in);
    Tensor glu = up ? walk.take(GGML_OP_GLU, gate.out) : nullptr;
    if (!glu || glu->src[0] != gate.out || glu->src[1] != up->out || gate.ids != up->ids ||
        !round_input_alike(gate.matrix, up->matrix)) {
        return {};
    }
    GluPart part{gate, up->matrix, activation_of(glu), glu, gate.constant && up->constant};
    const bool fused = walk.exact() && stock_fuses_glu(walk, first, glu);
    const char * reason = !part.activation.kind ? "no kernel has this kind of GLU"
                          : walk.exact() ? stock_rounds_glu_otherwise(gate.matrix, part.up, part.activation, fused)
                                         : nullptr;
    if (reason) {
        walk.decline(reason);
        return {};
    }
    part.gate.matrix.half_sums &= !fused;
    part.up.half_sums &= !fused;
    return part;
}

static std::optional<GluPart> take_ungated(Walk & walk, const ProjectionPart & gate) {
    if (Tensor gelu = !walk.exact() ? walk.take(GGML_UNARY_OP_GELU, gate.out) : nullptr) {
        return ggml_are_same_shape(gelu, gate.out)
                   ? std::optional(GluPart{gate, {}, {Activation::gelu}, gelu, gate.constant})
                   : std::nullopt;
    }
    Tensor relu = walk.take(GGML_UNARY_OP_RELU, gate.out), square = relu ? walk.take(GGML_OP_SQR, relu) : nullptr;
    if (!square || !ggml_are_same_shape(square, gate.out) || (walk.exact() && gate.matrix.scale && gate.matrix.bias)) {
        return {};
    }
    return GluPart{gate, {}, {Activation::relu_squared}, square, gate.constant};
}

std::optional<GluPart> take_glu(Walk & walk, ggml_op op, Tensor source) {
    Walk ahead = walk;
    const auto gate = take_projection(ahead, op, source);
    const auto glu = !gate            ? std::nullopt
                     : ahead.peek(op) ? take_gated(ahead, walk.next(), *gate)
                                      : take_ungated(ahead, *gate);
    if (glu) {
        walk = ahead;
    }
    return glu;
}

MergePart take_merge(Walk & walk, Tensor branch) {
    Walk ahead = walk;
    Tensor scale = ahead.take(GGML_OP_SCALE, branch);
    Tensor add = ahead.take(GGML_OP_ADD);
    Tensor value = scale ? scale : branch;
    Tensor residual = add ? other_operand(add, value) : nullptr;
    // Each thread reads the residual value that it replaces, so only an exact alias is safe.
    if (!is_floats(residual, ggml_nelements(branch)) || !ggml_are_same_shape(residual, value) ||
        !ahead.precedes(residual) || !is_aligned(residual) || (overlap(add, residual) && add->data != residual->data)) {
        return {branch, {data_of(branch), nullptr, false, {}}};
    }
    walk = ahead;
    return {add, {data_of(add), data_of(residual), scale != nullptr, scale ? affine_of(scale) : Affine{}}, residual};
}

} // namespace flashrt
