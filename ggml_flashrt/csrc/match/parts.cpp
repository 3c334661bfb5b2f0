#include "match/parts.h"

#include <climits>

#include "ggml-impl.h"
#include "kernels/matmul/matmul.h"
#include "kernels/matvec/matvec.h"

namespace flashrt {

Affine affine_of(Tensor scale) {
    return {ggml_get_op_params_f32(scale, 0), ggml_get_op_params_f32(scale, 1)};
}

bool fits_stream(const Walk & walk, int width, Norm norm, int sides) {
    return walk.site().most_tokens > 1 ||
           one_token::most_tile_rows(walk.site().device, {nullptr, width, norm}, sides, 2) ||
           walk.decline("the input row does not fit in shared memory");
}

std::optional<NormPart> take_norm(Walk & walk, Tensor source) {
    Walk ahead = walk;
    Tensor norm = ahead.take(GGML_OP_RMS_NORM, source);
    Tensor mul = norm ? ahead.take(GGML_OP_MUL, norm) : nullptr;
    if (!mul || mul->src[0] != norm) {
        return {};
    }
    Tensor in = norm->src[0], weight = mul->src[1];
    // Stock sums in another order unless it can load four values at once.
    if (!is_floats(in, ggml_nelements(norm)) || !is_row(weight, in->ne[0]) || in->ne[0] % 4 ||
        in->ne[0] > kMaxNormWidth || !is_aligned(in) || !is_aligned(weight)) {
        return {};
    }
    walk = ahead;
    return NormPart{in, weight, mul, {data_of(weight), ggml_get_op_params_f32(norm, 0)}};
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
    return weight->nb[2] % 16 == 0 && ids->nb[0] == sizeof(int32_t) && (in->ne[1] == 1 || in->ne[1] == ids->ne[0]);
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

static Tensor take_bias(Walk & walk, Tensor product, Tensor & out) {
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
                       is_constant(weight) && weight->ne[0] % kBlockValues == 0 && weight->ne[1] % 4 == 0;
    return suits && site.fp8_of && !site.exact ? site.fp8_of(weight) : nullptr;
}

bool round_input_alike(const Matrix & one, const Matrix & other) {
    return one.fp8_input().inverse == other.fp8_input().inverse;
}

std::optional<ProjectionPart> take_projection(Walk & walk, ggml_op op, Tensor source) {
    Walk ahead = walk;
    Tensor product = ahead.take(op);
    const ggml_type type = product ? product->src[0]->type : GGML_TYPE_COUNT;
    const bool is_16_bit = type == GGML_TYPE_F16 || type == GGML_TYPE_BF16;
    if (!(type == GGML_TYPE_NVFP4 || (is_16_bit && walk.site().fp8)) ||
        (source && origin(product->src[1]) != origin(source))) {
        return {};
    }
    Tensor weight = product->src[0], ids = product->src[2], out = product;
    const int tokens = product->ne[op == GGML_OP_MUL_MAT ? 1 : 2];
    if (!walk.takes_tokens(tokens)) {
        return {};
    }
    if (!is_plain_product(product)) {
        walk.decline("an operand is strided, broadcast or misaligned");
        return {};
    }
    const Fp8Product * fp8 = find_fp8(walk.site(), product);
    if (walk.site().fp8 != (fp8 != nullptr)) {
        return {};
    }
    if (batched::is_wide(tokens) && (!walk.site().device.wgmma || weight->ne[1] % 4 || weight->ne[2] > INT16_MAX)) {
        walk.decline("the prefill matmul needs Hopper, and rows in fours");
        return {};
    }
    if (tokens > 1 && !batched::is_wide(tokens) && !fp8 &&
        !batched::fits_matmul(walk.site().device, {nullptr, nullptr, nullptr, int(weight->ne[0])})) {
        walk.decline("the rows do not fit in shared memory");
        return {};
    }
    Tensor scale = take_scale(ahead, out);
    const bool scale_fused = !scale || !walk.site().exact || ahead.stock_fuses(walk.next(), {out});
    Tensor bias = take_bias(ahead, product, out);
    walk = ahead;
    return ProjectionPart{
        product->src[1],
        ids,
        out,
        {data_of<uint8_t>(weight), data_of(scale), data_of(bias), int(weight->ne[0]), int(weight->ne[1]), fp8},
        ids ? GivenIds{data_of<int32_t>(ids), int(ids->nb[1] / sizeof(int32_t)), int(ids->ne[0]), int(weight->ne[2])}
            : GivenIds{},
        tokens,
        is_constant(weight) && is_constant(scale) && is_constant(bias),
        scale_fused};
}

std::optional<ProjectionPart> take_lone_projection(Walk & walk, ggml_op op, Tensor source) {
    Walk ahead = walk;
    const auto part = take_projection(ahead, op, source);
    if (!part) {
        return {};
    }
    Walk beyond = ahead;
    const bool gates = walk.site().exact && take_projection(beyond, op, part->in) && beyond.peek(GGML_OP_GLU);
    if (gates || !part->scale_fused) {
        walk.decline("stock fuses this product with what follows, and rounds otherwise");
        return {};
    }
    walk = ahead;
    return part;
}

std::optional<GluPart> take_glu(Walk & walk, ggml_op op, Tensor source) {
    Walk ahead = walk;
    const auto gate = take_projection(ahead, op, source);
    const auto up = gate ? take_projection(ahead, op, gate->in) : std::nullopt;
    Tensor glu = up ? ahead.take(GGML_OP_GLU, gate->out) : nullptr;
    if (!glu || glu->src[0] != gate->out || glu->src[1] != up->out || gate->ids != up->ids ||
        !round_input_alike(gate->matrix, up->matrix)) {
        return {};
    }
    if (ggml_get_glu_op(glu) != GGML_GLU_OP_SWIGLU || ggml_get_op_params_i32(glu, 1)) {
        walk.decline("the GLU is not SwiGLU");
        return {};
    }
    // The kernel forms fma(sum, scale, bias), which stock does only in its fused kernel.
    const auto both = [](const ProjectionPart & part) { return part.matrix.scale && part.matrix.bias; };
    if (walk.site().exact && (both(*gate) || both(*up)) &&
        !(both(*gate) && both(*up) && gate->in == up->in && ahead.stock_fuses(walk.next(), {glu}))) {
        walk.decline("stock rounds between scale and bias here");
        return {};
    }
    walk = ahead;
    return GluPart{*gate, *up, glu};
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
    return {add, {data_of(add), data_of(residual), scale != nullptr, scale ? affine_of(scale) : Affine{}}};
}

} // namespace flashrt
