#include "kernels/attention/attention.h"

#include <algorithm>

#include "kernels/attention/cache.h"
#include "plan/staging.h"

namespace flashrt::attention {

// Stock splits a longer cache among idle SMs, and the prefill kernels do not.
constexpr int kMostUnsplitCells = 2048;
constexpr const char * kFewQueries = "few queries read a long cache";

const char * cache_refusal(const AttentionPlan & plan, const Device & device) {
    if (!plan.mask) {
        const bool suits = plan.head_size == UnmaskedArgs::kHeadSize && plan.reads_f16() && !plan.cap && !plan.sinks &&
                           !plan.rows && plan.cells <= UnmaskedArgs::kMostCells;
        return suits ? nullptr : "with no mask, there are not at most 1,024 plain F16 cells with heads of 72";
    }
    if (!is_cache_type(plan.k.type) || !is_cache_type(plan.v.type) || !with_head_size(plan.head_size, [](auto) {})) {
        return "the cache is not F16, BF16, Q8_0 or Q4_0 with heads of 64, 128, 256 or 512";
    }
    if (batched::is_wide(plan.queries * plan.sequences) &&
        (!plan.reads_f16() || plan.cap || plan.head_size > WidePrefillArgs::kHeadSize)) {
        return "in prefill, the cache is not F16 with heads of at most 256, or there is a soft cap";
    }
    return device.shared_bytes < kSharedBytes ? "a tile of the cache does not fit in shared memory" : nullptr;
}

Grid configure(SplitArgs & args, const Device & device) {
    if (const char * reason = cache_refusal(args, device)) {
        return refuse(reason);
    }
    const int groups = args.kv_heads * ceil_div(args.heads / args.kv_heads, SplitArgs::kGroupHeads);
    args.split_cells = SplitArgs::kSplitCells;
    args.splits = args.cells / args.split_cells;
    return {{groups, args.splits, args.sequences}, 32 * SplitArgs::kWarps};
}

Grid configure(QueriesArgs & args, const Device & device) {
    if (kSharedBytes > device.shared_bytes) {
        return refuse("a tile of the cache does not fit in shared memory");
    }
    const int ratio = args.heads / args.kv_heads, rows = QueriesArgs::most_rows(args.head_size);
    args.passes = ceil_div(ratio, rows);
    args.group_heads = ceil_div(ratio, args.passes);
    args.runs = ceil_div(args.queries, std::min(rows / args.group_heads, QueriesArgs::kMostQueries));
    args.run_queries = ceil_div(args.queries, args.runs);
    // Each run reads the cache again. Stock reads it once, but first converts all of one that is not F16.
    const Tuning & tuning = device.tuning;
    const bool is_long = args.cells >= tuning.long_cells;
    const int blocks = args.kv_heads * args.passes * args.runs;
    const bool is_small =
        !is_long && int64_t(blocks) * args.sequences * args.cells * args.head_size <= tuning.most_reread_values;
    if (!args.invariant && !is_small &&
        args.runs > (args.reads_f16() && is_long ? tuning.most_f16_runs : tuning.most_runs)) {
        return refuse("stock's kernel is quicker with this many queries");
    }
    const int places = device.sm_count * (args.head_size > 256 ? 1 : 2);
    args.split_cells =
        args.queries == 1 || args.invariant
            ? std::min(32768 / args.head_size, AttentionPlan::kPaddedCells)
            : round_up(ceil_div(args.cells, std::max(places / blocks / args.sequences, 1)), QueriesArgs::kTileCells);
    args.splits = ceil_div(args.cells, args.split_cells);
    return {{blocks, args.splits, args.sequences}, 128};
}

Grid configure(JoinArgs & args, const Device &) {
    args.team = std::min(ceil_div(args.splits, args.stride * JoinArgs::kFan), JoinArgs::kFan);
    const int teams = std::max(JoinArgs::kLeastWarps / args.team, 1);
    return {
        {ceil_div(args.out_rows() * args.slices(), teams), ceil_div(args.splits, args.stride * JoinArgs::kPassSplits)},
        32 * args.team * teams};
}

Grid configure(UnmaskedArgs & args, const Device & device) {
    if (args.overwrites_input || device.shared_bytes < kSharedBytes) {
        return refuse("the output overwrites the queries, or the tiles do not fit in shared memory");
    }
    return {{ceil_div(args.queries, UnmaskedArgs::kQueries), args.heads, args.sequences}, UnmaskedArgs::kThreads};
}

Grid configure(ExactPrefillArgs & args, const Device & device) {
    if (const char * reason = cache_refusal(args, device)) {
        return refuse(reason);
    }
    if (args.tiles() > TiledArgs::kMostTiles || args.splitting.form != Splitting::mma_rows) {
        return refuse("stock splits this attention in a way that no kernel of ours does");
    }
    const int group_heads = args.splitting.group_heads;
    const int groups = args.kv_heads * ceil_div(args.heads / args.kv_heads, group_heads);
    const int runs = ceil_div(args.queries, Splitting::kTileRows / group_heads);
    const size_t blocks = size_t(groups) * runs * args.sequences;
    if (5 * blocks < 4 * round_up(blocks, 2 * device.sm_count) && args.cells > kMostUnsplitCells) {
        return refuse(kFewQueries);
    }
    return {{groups, runs, args.sequences}, 2 * Splitting::kTileRows};
}

Grid configure(PrefillArgs & args, const Device & device) {
    if (const char * reason = cache_refusal(args, device)) {
        return refuse(reason);
    }
    if (!device.wgmma || device.shared_bytes < PrefillArgs::kSharedBytes ||
        args.heads / args.kv_heads > args.run_rows() || args.tiles() > TiledArgs::kMostTiles) {
        return refuse("prefill attention needs Hopper, and at most 524,288 cells");
    }
    if (2 * args.runs() * args.kv_heads * args.sequences < device.sm_count && args.cells > kMostUnsplitCells) {
        return refuse(kFewQueries);
    }
    return {{args.kv_heads, args.runs(), args.sequences}, 3 * 128};
}

Grid configure(ListArgs & args, const Device &) {
    return {{args.runs(), args.sequences}, ListArgs::kThreads};
}

} // namespace flashrt::attention
