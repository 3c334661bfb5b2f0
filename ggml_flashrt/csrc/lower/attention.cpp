#include "kernels/attention/cache.h"
#include "lower/families.h"

namespace flashrt::attention {

constexpr size_t kMostPartialBytes = size_t(32) << 20;

void lower_lone_query(Lowering & to, LoneQueryArgs args) {
    // The vector form sums in F32 too, and is the quicker one on a short cache.
    if (to.level != Level::exact && !is_plain_attention(args)) {
        return to.refuse("only F16 caches with heads of 64 or 128 are summed in F32");
    }
    if (to.level != Level::exact && args.splitting.form != Splitting::vector) {
        const int to_fill_gpu = std::max(2 * to.device.sm_count / args.head_groups(), 1);
        args.splitting = {Splitting::mma_f32, std::min(to_fill_gpu, args.cells / Splitting::kTileCells)};
    }
    args.unfinished.ops[0].head_size = args.head_size;
    args.parts = to.scratch.take<float>(args.all_part_floats());
    if (args = to.add(args); !args.clustered) {
        to.add(LoneJoinArgs{args});
    }
}

// Many long sequences take turns with the scratch, which changes none of their bits.
template <typename Args>
static void lower_splits(Lowering & to, const AttentionPlan & plan) {
    Args args{{plan}};
    if (const Grid grid = configure(args, to.device); grid.refusal) {
        return to.refuse(grid.refusal);
    }
    const size_t rows = size_t(plan.queries) * plan.heads, partials = rows * args.splits; // of a sequence
    const size_t sequence_bytes = partials * (plan.head_size + 2) * sizeof(float);
    const int together =
        plan.queries > 1 ? plan.sequences : std::clamp<size_t>(kMostPartialBytes / sequence_bytes, 1, plan.sequences);
    if (together < plan.sequences && plan.overwrites_input) {
        return to.refuse("the output overwrites queries that a later turn reads");
    }
    args.partial_out = to.scratch.take<float>(together * partials * plan.head_size);
    args.partial_stats = to.scratch.take<float>(together * partials * 2);
    for (size_t first = 0; first < size_t(plan.sequences); first += together) {
        args.sequences = std::min<int>(together, plan.sequences - first);
        args.q = plan.q + first * plan.q_sequence_stride;
        args.k.data = plan.k.data + first * plan.k.sequence_stride;
        args.v.data = plan.v.data + first * plan.v.sequence_stride;
        args.mask = plan.mask + first * plan.mask_stride;
        args.rows = plan.rows ? plan.rows + first * plan.cells : nullptr;
        args.out = plan.out + first * rows * plan.head_size;
        to.add(args);
        for (int stride = 1; stride == 1 || stride < args.splits; stride *= JoinArgs::kJoinedSplits) {
            to.add(JoinArgs{args, stride});
        }
    }
}

static void lower_prefill(Lowering & to, const AttentionPlan & plan) {
    PrefillArgs args{{plan}};
    if (const Grid grid = configure(args, to.device); grid.refusal) {
        return to.refuse(grid.refusal);
    }
    args.tile_lists = to.scratch.take<uint16_t>(size_t(args.sequences) * args.runs() * (args.tiles() + 1));
    to.add(ListArgs{args});
    to.add(args);
}

void lower(Lowering & to, const AttentionPlan & plan) {
    if (plan.queries * plan.sequences == 1) {
        lower_lone_query(to, {plan});
    } else if (plan.queries == 1 && is_plain_attention(plan)) {
        lower_splits<SplitArgs>(to, plan);
    } else if (!batched::is_wide(plan.queries * plan.sequences)) {
        lower_splits<QueriesArgs>(to, plan);
    } else if (to.level == Level::exact) {
        to.add(ExactPrefillArgs{{plan}});
    } else {
        lower_prefill(to, plan);
    }
}

} // namespace flashrt::attention
