// denseffn: norm, gate, up, activation, down and the residual. It ends with the activation if down is left to stock.
#include "match/matchers.h"
#include "match/parts.h"

namespace flashrt {

bool match_denseffn(Walk & walk, Plan & plan) {
    const auto norm = take_shifted_norm(walk);
    const auto glu = take_glu(walk, GGML_OP_MUL_MAT, norm ? norm->out : nullptr);
    if (!glu || (norm && ggml_nrows(norm->in) != glu->gate.tokens)) {
        return false;
    }
    Tensor in = norm ? norm->in : glu->gate.in;
    const auto down = take_lone_projection(walk, GGML_OP_MUL_MAT, glu->out);
    if (down ? down->tokens != glu->gate.tokens : walk.site().fp8) {
        return false;
    }
    if (!down && walk.exact() && (overlap(glu->out, in) || (norm && overlap(glu->out, norm->weight)))) {
        return walk.decline("the output overwrites an operand");
    }
    const MergePart merged = down ? take_merge(walk, down->out) : MergePart{glu->out, {data_of(glu->out)}};

    FfnPlan ffn{};
    ffn.tokens = glu->gate.tokens;
    ffn.x = data_of(in);
    ffn.norm = norm ? norm->norm : Norm{};
    ffn.shift = norm ? norm->shift : NormShift{};
    ffn.dense[0] = glu->gate.matrix;
    ffn.dense[1] = glu->up;
    ffn.dense[2] = down ? down->matrix : Weights{};
    ffn.activation = glu->activation;
    ffn.merge = merged.merge;
    ffn.constant = glu->constant && (!down || down->constant) && (!norm || is_constant(norm->weight));
    plan = ffn;
    return walk.seal({merged.out});
}

} // namespace flashrt
