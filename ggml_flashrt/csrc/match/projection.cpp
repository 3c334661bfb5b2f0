// matvec, matvec_id and oproj: one product, without or with a residual.
#include "match/matchers.h"
#include "match/parts.h"

namespace flashrt {

static bool match_projection(Walk & walk, Plan & plan, ggml_op op, bool with_residual) {
    const auto part = take_lone_projection(walk, op);
    if (!part) {
        return false;
    }
    const MergePart merged = with_residual ? take_merge(walk, part->out) : MergePart{part->out, {data_of(part->out)}};
    if (with_residual && !merged.merge.residual) {
        return false;
    }
    const bool overwrites_input = overlap(merged.out, part->in);
    if (part->ids && walk.exact() && (overwrites_input || overlap(merged.out, part->ids))) {
        return walk.decline("the output overwrites an operand");
    }
    plan = ProjectionPlan{part->tokens,     data_of(part->in), part->ids && part->in->ne[1] > 1,
                          part->matrix,     part->given,       merged.merge,
                          overwrites_input, part->constant};
    return walk.seal({merged.out});
}

bool match_matvec(Walk & walk, Plan & plan) {
    return match_projection(walk, plan, GGML_OP_MUL_MAT, false);
}

bool match_matvec_id(Walk & walk, Plan & plan) {
    return match_projection(walk, plan, GGML_OP_MUL_MAT_ID, false);
}

bool match_oproj(Walk & walk, Plan & plan) {
    return match_projection(walk, plan, GGML_OP_MUL_MAT, true);
}

} // namespace flashrt
