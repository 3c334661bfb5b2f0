#include "kernels/attention/cache.h"
#include "lower/families.h"

namespace flashrt::attention {

constexpr size_t kMostPartialBytes = size_t(32) << 20;
constexpr const char * kOverwritesQueries = "the output overwrites queries that a later turn reads";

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
    if (LongQuantsArgs quarters{args}; !configure(quarters, to.device).refusal) {
        quarters.parts = to.scratch.take<float>(quarters.all_part_floats());
        to.add(LoneJoinArgs{to.add(quarters), true});
        return;
    }
    args.parts = to.scratch.take<float>(args.all_part_floats());
    if (args = to.add(args); !args.clustered) {
        to.add(LoneJoinArgs{args});
    }
}

static AttentionPlan part_of(AttentionPlan plan, size_t first, int sequences) {
    plan.sequences = sequences;
    plan.q += first * plan.q_sequence_stride;
    plan.k.data += first * plan.k.sequence_stride;
    plan.v.data += first * plan.v.sequence_stride;
    plan.mask += first * plan.mask_stride;
    plan.rows += plan.rows ? first * plan.cells : 0;
    plan.out += first * plan.queries * plan.heads * plan.head_size;
    return plan;
}

// Of one sequence.
static size_t partial_bytes(const PartialArgs & args) {
    return size_t(args.queries) * args.heads * args.splits * (args.head_size + 2) * sizeof(float);
}

// Many long sequences take turns with the scratch, which changes none of their bits.
template <typename Args>
static void lower_splits(Lowering & to, Args args) {
    if (const Grid grid = configure(args, to.device); grid.refusal) {
        return to.refuse(grid.refusal);
    }
    const AttentionPlan plan = args;
    const int together = plan.queries > 1
                             ? plan.sequences
                             : std::clamp<size_t>(kMostPartialBytes / partial_bytes(args), 1, plan.sequences);
    if (together < plan.sequences && plan.overwrites_input) {
        return to.refuse(kOverwritesQueries);
    }
    const size_t partials = size_t(together) * plan.queries * plan.heads * args.splits;
    args.partial_out = to.scratch.take<float>(partials * plan.head_size);
    args.partial_stats = to.scratch.take<float>(partials * 2);
    float * const joined_stats = to.scratch.take<float>(partials * 2);
    for (int first = 0; first < plan.sequences; first += together) {
        static_cast<AttentionPlan &>(args) = part_of(plan, first, std::min(together, plan.sequences - first));
        to.add(args);
        for (JoinArgs join{args, 1, joined_stats}; join.stride == 1 || join.stride < args.splits;
             join.stride *= JoinArgs::kPassSplits) {
            to.add(join);
            std::swap(join.partial_stats, join.joined_stats);
        }
    }
}

// Splits are fixed, so the queries of a sequence take turns with the scratch too.
static void lower_invariant(Lowering & to, const AttentionPlan & plan) {
    QueriesArgs args{{plan}, true};
    configure(args, to.device);
    if (plan.queries == 1 || plan.sequences * partial_bytes(args) <= kMostPartialBytes) {
        return lower_splits(to, args);
    }
    if (plan.overwrites_input) {
        return to.refuse(kOverwritesQueries);
    }
    const int together = std::max<int>(kMostPartialBytes * plan.queries / partial_bytes(args), 1);
    const Carver start = to.scratch;
    Carver largest = start;
    for (int sequence = 0; sequence < plan.sequences; ++sequence) {
        for (int first = 0; first < plan.queries; first += together) {
            QueriesArgs turn{{part_of(plan, sequence, 1)}, true};
            turn.queries = std::min(together, plan.queries - first);
            turn.q += first * plan.q_query_stride;
            turn.mask += first * plan.mask_query_stride;
            turn.out += size_t(first) * plan.heads * plan.head_size;
            to.scratch = start;
            lower_splits(to, turn);
            largest = sequence + first ? largest : to.scratch;
        }
    }
    to.scratch = largest;
}

static void lower_prefill(Lowering & to, const AttentionPlan & plan) {
    PrefillArgs args{{plan}};
    if (const Grid grid = configure(args, to.device); grid.refusal) {
        return to.refuse(grid.refusal);
    }
    args.tile_lists = to.scratch.take<uint16_t>(size_t(args.sequences) * args.runs() * (args.tiles() + 1));
    to.add(ListArgs{args});
    plan.head_size > 128 ? void(to.add(WidePrefillArgs{args})) : void(to.add(args));
}

void lower(Lowering & to, const AttentionPlan & plan) {
    if (!plan.mask) {
        to.add(UnmaskedArgs{plan});
    } else if (to.level == Level::invariant) {
        lower_invariant(to, plan);
    } else if (plan.queries * plan.sequences == 1) {
        lower_lone_query(to, {plan});
    } else if (plan.queries == 1 && is_plain_attention(plan)) {
        lower_splits(to, SplitArgs{{plan}});
    } else if (!batched::is_wide(plan.queries * plan.sequences)) {
        lower_splits(to, QueriesArgs{{plan}});
    } else if (to.level == Level::exact) {
        to.add(ExactPrefillArgs{{plan}});
    } else {
        lower_prefill(to, plan);
    }
}

} // namespace flashrt::attention
