// Who stages a matmul's input: a kernel of its own, or the one of the window before that makes those rows.
#include <algorithm>

#include "lower/families.h"

namespace flashrt::batched {
namespace {

using Made = std::pair<const float *, size_t>; // an output, and its number of values

Made made_by(const ProgramArgs & args) {
    return {args.out, args.values};
}

Made made_by(const AttentionPlan & args) {
    return {args.out, size_t(args.sequences) * args.queries * args.heads * args.head_size};
}

Made made_by(const CombineArgs & args) {
    return {args.merge.out, size_t(args.tokens) * args.width};
}

Made made_by(const FinishArgs & args) {
    return {args.products[0].merge.out, size_t(args.tokens) * args.products[0].matrix.rows};
}

template <typename Maker>
bool hand_to_one(Step & step, const Staging & in, const Device & device) {
    const Maker * maker = std::get_if<Maker>(&step.args);
    if (!maker || made_by(*maker) != Made{in.x, size_t(in.rows) * in.width}) {
        return false;
    }
    Staged<Maker> both{*maker, in};
    const Grid grid = configure(both, device);
    if (!grid.refusal) {
        step = {grid, both};
    }
    return !grid.refusal;
}

template <typename... Makers>
struct MakerList {
    static bool has(const Step & step) { return (std::holds_alternative<Makers>(step.args) || ...); }

    static bool hand_to(Step & step, const Staging & in, const Device & device) {
        return (hand_to_one<Makers>(step, in, device) || ...);
    }
};

using Makers = MakerList<ProgramArgs, attention::JoinArgs, attention::UnmaskedArgs, CombineArgs, FinishArgs>;

// Normed rows that the graph reads may have the memory of the maker's operands.
bool stage_early(Lowering & to, const Staging & in) {
    if (in.routing.groups.pairs || in.normed || (in.norm.weight && !in.constant)) {
        return false;
    }
    for (size_t index = to.previous_window; index < to.this_window; ++index) {
        if (Makers::hand_to(to.steps[index], in, to.device)) {
            return true;
        }
    }
    return false;
}

} // namespace

void stage(Lowering & to, const Staging & in) {
    if ((to.staged_early = stage_early(to, in))) {
        return;
    }
    if (in.is_plain()) {
        to.add(StageArgs(in));
    } else if (size_t(in.rows) * in.width > INT32_MAX) {
        to.refuse("there are too many values to stage");
    } else {
        Staged<ProgramArgs> alone{{{in.rows * in.width}}, in};
        alone.add({RowStep::load, alone.whole(in.x)});
        to.add(alone);
    }
}

} // namespace flashrt::batched

bool flashrt::may_stage_for_next(const Lowering & to) {
    return std::any_of(to.steps.begin() + to.this_window, to.steps.end(), batched::Makers::has);
}
