#include "kernels/matmul/wide.h"

#include <algorithm>

#include "kernels/formats/list.h"

namespace flashrt::batched {

static int most_tiles(const MatmulArgs & args, int columns) {
    int tiles = 0;
    for (const Product & product : args.products) {
        tiles += WideTiling::row_tiles(product) *
                 (product.pairs_per_row ? args.groups.most() : ceil_div(args.tokens, columns));
    }
    return tiles;
}

Grid configure(WideTiling & args, const Device & device) {
    if (!device.wgmma || device.shared_bytes < WideTiling::kSharedBytes) {
        return refuse("the prefill matmul needs Hopper");
    }
    for (const Product & product : args.products) {
        if (product.matrix.rows % WideTiling::rows_together(formats::geometry(product.matrix.format).alignment) ||
            args.groups.experts > INT16_MAX) {
            return refuse("the prefill matmul needs rows in fours, or for some formats in eights");
        }
    }
    // Narrow tiles fill more SMs, but each has a fixed cost.
    const auto cost = [&](int columns) {
        return ceil_div(most_tiles(args, columns), device.sm_count) * (columns + device.tuning.wide_tile_cost);
    };
    for (int columns = kWideGroup; !args.groups.pairs && columns > 0; columns -= WideTiling::kColumnStep) {
        args.dense_columns = cost(columns) < cost(args.dense_columns) ? columns : args.dense_columns;
    }
    const int tiles = most_tiles(args, args.dense_columns);
    const int blocks = std::max(std::min(tiles, device.sm_count), ceil_div(tiles, WideTiling::kMostTiles));
    return {{blocks}, WideTiling::kThreads, WideTiling::kSharedBytes};
}

} // namespace flashrt::batched
