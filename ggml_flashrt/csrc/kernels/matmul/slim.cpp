#include "kernels/matmul/slim.h"

#include <algorithm>

namespace flashrt::batched {

Grid configure(SlimArgs & args, const Device & device) {
    constexpr int kMostTiles = 65535, kLeastSplitSteps = 2;
    int tiles = 0;
    for (int i = 0; i < 3; ++i) {
        const Product & product = args.products[i];
        if (product.matrix.rows % 4) {
            return refuse("the output rows do not come in fours");
        }
        args.first_tiles[i] = tiles;
        tiles += ceil_div(product.matrix.rows, SlimArgs::output_rows(product));
    }
    args.columns = args.tokens <= 32 ? 32 : 64;
    args.column_tiles = ceil_div(args.tokens, args.columns);
    if (!SlimArgs::runs_on(device) || is_wide(args.tokens) || tiles * args.column_tiles > kMostTiles) {
        return refuse("the matmul for plain weights needs Hopper, and at most 128 tokens");
    }
    // The splits follow from the matrices alone, and so does the order of each sum.
    int splits = 1;
    while (2 * splits <= device.tuning.cluster_blocks && 2 * splits * tiles <= 3 * device.sm_count / 2 &&
           2 * splits * kLeastSplitSteps <= args.steps()) {
        splits *= 2;
    }
    args.split_steps = ceil_div(args.steps(), splits);
    const int sent_columns = splits > 1 ? std::max(args.columns, splits * SlimArgs::kGroupColumns) : 0;
    const int fixed = SlimArgs::kBarrierBytes + sent_columns * SlimArgs::kTileRows * sizeof(float);
    const int stage_bytes = SlimArgs::stage_bytes(args.columns);
    // Two stages hold the totals.
    args.stages = std::clamp(std::min((device.tuning.slim_bytes - fixed) / stage_bytes, args.split_steps), 2,
                             SlimArgs::kMostStages);
    return {
        {splits, tiles * args.column_tiles}, SlimArgs::kThreads, size_t(fixed + args.stages * stage_bytes), splits > 1};
}

} // namespace flashrt::batched
