#include "lower/families.h"

namespace flashrt::recurrent {

// The norm, and the gate unless `read` is `gated` already, as a row program.
static RowsPlan ending(const MixerArgs & args, bool gated) {
    const Slab & gate = args.inputs[RecurrentPlan::gate];
    const RowOperand gates{gate.data, args.columns(), gate.stride};
    RowsPlan rows{args.tokens * args.columns(), args.norm_width, args.out};
    const bool gates_first = args.kind == RecurrentPlan::mamba;
    const auto add_gate = [&] {
        rows.add({RowStep::load, gates});
        rows.add({RowStep::silu});
        rows.add({RowStep::mul});
    };
    rows.add({RowStep::load, rows.whole(args.read)});
    if (gates_first && !gated) {
        add_gate();
    }
    rows.add_norm(args.out_norm.eps);
    rows.add({RowStep::mul, {args.out_norm.weight, args.norm_weights}});
    if (!gates_first) {
        add_gate();
    }
    rows.overwrites_operand = args.overwrites_gate && !gated;
    return rows;
}

// The router's kernel takes the precise products: both at once, if they have one format.
static std::vector<batched::LogitsArgs> precise_products(Lowering & to, const MixerArgs & args, float * const * outs) {
    std::vector<batched::LogitsArgs> launches;
    for (int i = RecurrentPlan::rate; i < RecurrentPlan::kInputs; ++i) {
        if (const Weights & matrix = args.matrices[i]; args.is_precise(i)) {
            batched::LogitsArgs logits{args.x, args.tokens, args.norm, {matrix}, {matrix.rows}, outs[i]};
            logits.groups.counts = to.scratch.take<int32_t>(matrix.rows + 1);
            logits.constant = args.constant;
            if (i == RecurrentPlan::rate && args.is_precise(i + 1) && args.matrices[i + 1].format == matrix.format) {
                logits.router.shared_gate = args.matrices[++i].data;
                logits.shared_rows = args.matrices[i].rows;
                logits.shared_logits = outs[i];
            }
            launches.push_back(logits);
        }
    }
    return launches;
}

static void add_products(Lowering & to, MixerArgs & args) {
    const bool lone = to.is_lone(args.tokens);
    Projections products{args.tokens, args.x, args.norm, nullptr, args.constant};
    for (int i = 0; i < RecurrentPlan::kInputs; ++i) {
        const Weights & matrix = args.matrices[i];
        products.matrices[i] = !lone && args.is_precise(i) ? Weights{} : matrix;
        args.inputs[i] = {products.outs[i] = to.scratch.take<float>(size_t(args.tokens) * matrix.rows), matrix.rows};
    }
    if (lone) {
        return one_token::project(to, products);
    }
    batched::project(to, products, precise_products(to, args, products.outs));
}

// Up to 128 tokens, a step's bits must not depend on where the batch starts, as they would in chunks.
static void add_scan(Lowering & to, const ConvolveArgs & convolved) {
    if (!batched::is_wide(convolved.tokens)) {
        to.add(ScanArgs{convolved});
        return;
    }
    ChunkArgs args{convolved};
    const size_t chunks = size_t(args.sequences) * args.chunks();
    args.group_tiles = to.scratch.take<ChunkArgs::Group>(chunks * args.groups);
    args.head_tiles = to.scratch.take<ChunkArgs::Head>(chunks * args.heads);
    to.add(FoldArgs{args});
    to.add(ChunkScanArgs{args});
}

void lower(Lowering & to, const RecurrentPlan & plan) {
    MixerArgs args{plan};
    for (const StateRows & rows : {plan.history, plan.state}) {
        if (rows.zeroed) {
            to.add(ZeroArgs{rows.zeroed, rows.width * sizeof(float)});
        }
    }
    const bool saves = plan.sequences > 1 || plan.overwrites_sources;
    if (saves) {
        args.moved = to.scratch.take<float>(size_t(plan.sequences) * plan.state.width);
        const SaveArgs save =
            to.add(SaveArgs{args, to.scratch.take<int32_t>(plan.sequences),
                            plan.gathered ? nullptr : to.scratch.take<float>(plan.sequences * plan.history.width)});
        args.sources = save.saved_sources;
        args.gathered = plan.gathered ? plan.gathered : save.saved_history;
    }
    if (plan.x) {
        add_products(to, args);
    }
    args.early = plan.constant && (plan.x || !saves);
    ShortArgs few{args, to.scratch.counters()};
    // An SM writes states slowly, so snapshots are spread over the GPU.
    if (plan.snapshots > 1 && plan.sequences * plan.columns() <= 64 * to.device.sm_count) {
        few.block_columns = 32;
    }
    if (plan.kind == RecurrentPlan::delta_net && plan.norm_width == few.block_columns && to.try_add(few)) {
        return;
    }
    few.read = args.read = to.scratch.take<float>(size_t(plan.tokens) * plan.columns());
    const bool is_short = to.try_add(few);
    if (!is_short) {
        add_scan(to, to.add(ConvolveArgs{args, to.scratch.take<float>(size_t(plan.tokens) * plan.channels())}));
    }
    lower_rows(to, ending(args, is_short && plan.kind == RecurrentPlan::mamba));
}

} // namespace flashrt::recurrent
