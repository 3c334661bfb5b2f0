#include "kernels/attention/attention.h"

#include "kernels/attention/cache.h"

namespace flashrt::attention {

// Stock splits a longer cache among idle SMs, and the prefill kernels do not.
constexpr int kMostUnsplitCells = 2048;
constexpr const char * kFewQueries = "few queries read a long cache";

const char * cache_refusal(const AttentionPlan & plan, const Device & device) {
    if (!is_cache_type(plan.k.type) || !is_cache_type(plan.v.type) || !with_head_size(plan.head_size, [](auto) {})) {
        return "the cache is not F16, BF16, Q8_0 or Q4_0 with heads of 64, 128, 256 or 512";
    }
    if (plan.queries * plan.sequences > 1 && !has_plain_cache(plan)) {
        return "in a batch, the cache is not F16 with heads of 64 or 128";
    }
    return device.shared_bytes < kSharedBytes ? "a tile of the cache does not fit in shared memory" : nullptr;
}

Grid configure(SplitArgs & args, const Device & device) {
    if (const char * reason = cache_refusal(args, device)) {
        return refuse(reason);
    }
    const int groups = args.kv_heads * ceil_div(args.heads / args.kv_heads, SplitArgs::kGroupHeads);
    return {{groups, args.splits(), args.sequences}, 32 * SplitArgs::kWarps};
}

Grid configure(JoinArgs & args, const Device &) {
    return {{ceil_div(args.sequences * args.heads, JoinArgs::kWarps),
             ceil_div(args.splits(), args.stride * JoinArgs::kJoinedSplits)},
            32 * JoinArgs::kWarps};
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
        args.heads / args.kv_heads > PrefillArgs::kRunRows || args.tiles() > TiledArgs::kMostTiles) {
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
