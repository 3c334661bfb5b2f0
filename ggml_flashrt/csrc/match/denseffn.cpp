// denseffn: norm, gate, up, SwiGLU, down and the residual.
#include "match/matchers.h"
#include "match/parts.h"

namespace flashrt {

bool match_denseffn(Walk & walk, Plan & plan) {
    const auto norm = take_norm(walk);
    const auto glu = take_glu(walk, GGML_OP_MUL_MAT, norm ? norm->out : nullptr);
    const auto down = glu ? take_lone_projection(walk, GGML_OP_MUL_MAT, glu->out) : std::nullopt;
    if (!down || down->tokens != glu->gate.tokens || (norm && ggml_nrows(norm->in) != down->tokens)) {
        return false;
    }
    const MergePart merged = take_merge(walk, down->out);

    FfnPlan ffn{};
    ffn.tokens = down->tokens;
    ffn.x = data_of(norm ? norm->in : glu->gate.in);
    ffn.norm = norm ? norm->norm : Norm{};
    ffn.dense[0] = glu->gate.matrix;
    ffn.dense[1] = glu->up.matrix;
    ffn.dense[2] = down->matrix;
    ffn.merge = merged.merge;
    ffn.constant = glu->gate.constant && glu->up.constant && down->constant && (!norm || is_constant(norm->weight));
    plan = ffn;
    return fits_stream(walk, ffn.dense[0].width, ffn.norm, 2) && fits_stream(walk, ffn.dense[2].width, {}) &&
           walk.seal({merged.out});
}

} // namespace flashrt
