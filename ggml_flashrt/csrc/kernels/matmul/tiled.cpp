#include "kernels/matmul/tiled.h"

namespace flashrt::batched {

// Returns the number of blocks.
static int tile(TiledArgs & args, int columns) {
    args.columns = columns;
    int blocks = 0;
    for (int i = 0; i < 3; ++i) {
        args.first_blocks[i] = blocks;
        blocks += TiledArgs::row_tiles(args.products[i]) * args.column_tiles(args.products[i]);
    }
    return blocks;
}

// Narrow tiles fill more SMs, but each decodes its weights again.
static int best_dense_columns(TiledArgs args, const Device & device) {
    const auto cost = [&](int columns) {
        return ceil_div(tile(args, columns), device.sm_count) * (columns + device.tuning.mma_tile_cost);
    };
    return cost(TiledArgs::kFewColumns) < cost(TiledArgs::kManyColumns) ? TiledArgs::kFewColumns
                                                                        : TiledArgs::kManyColumns;
}

int tiled_group_size(int pairs, int experts) {
    return pairs <= 40 * experts ? TiledArgs::kFewColumns : TiledArgs::kManyColumns;
}

Grid configure(TiledArgs & args, const Device & device) {
    const int blocks = tile(args, args.groups.pairs ? args.groups.size : best_dense_columns(args, device));
    return device.shared_bytes < TiledArgs::kRoom ? refuse("the tiles do not fit in shared memory")
                                                  : Grid{{blocks}, 32 * TiledArgs::kWarps};
}

} // namespace flashrt::batched
