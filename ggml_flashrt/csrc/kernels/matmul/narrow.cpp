#include "kernels/matmul/narrow.h"

#include <algorithm>

#include "kernels/formats/list.h"

namespace flashrt::batched {
namespace {

constexpr int kWarps = NarrowShape::kWarps;

// How many times tiles of 32 rows by 2,048 weights, and this many columns, would fill the GPU.
float waves(const MatmulArgs & args, const Device & device, int columns) {
    float work = 0;
    for (const Product & product : args.products) {
        const int column_tiles = product.pairs_per_row ? args.groups.most() : ceil_div(args.tokens, columns);
        work += float(product.matrix.rows + product.up.rows) * std::min(product.matrix.width, 2048) * column_tiles;
    }
    return work / (32 * 2048 * device.sm_count);
}

NarrowShape best_shape(const MatmulArgs & args, const Device & device) {
    // A block's loads of activations are what holds up a small dense product, so those get narrower tiles.
    const int columns =
        args.groups.pairs ? args.groups.size : std::min(args.tokens, waves(args, device, 32) < 0.6f ? 16 : 32);
    const int column_tiles = columns <= 8 ? 1 : columns <= 16 ? 2 : 4;
    // More rows in a tile need fewer loads of activations, and fewer rows keep more SMs busy.
    const float filled = waves(args, device, 8 * column_tiles);
    const bool is_small = column_tiles < 4 && filled < (column_tiles == 1 ? 2.0f : 0.5f);
    const int most = NarrowShape::most_row_tiles(formats::geometry(args.format()).row_tiles, column_tiles);
    return {std::min(filled >= 16 ? 4 : is_small ? 1 : 2, most), column_tiles};
}

Grid tile(NarrowArgs & args, const Device & device) {
    const NarrowShape & shape = args.shape;
    const int slab_bytes = kWarps * formats::geometry(args.format()).chunk_bytes;
    const size_t liked = std::min<size_t>(device.tuning.narrow_bytes, device.shared_bytes);
    int blocks = 0;
    size_t bytes = kWarps * shape.warp_sums() * sizeof(float);
    for (int i = 0; i < 3; ++i) {
        const Product & product = args.products[i];
        const int row_bytes = product.matrix.row_bytes, skew = row_bytes % 16 ? 16 : 0; // copies start on 16 bytes
        NarrowTiling & tiling = args.tilings[i] = {blocks};
        while (1 << tiling.k_shift < std::min(ceil_div(product.matrix.width, kChunkValues), kWarps)) {
            ++tiling.k_shift;
        }
        const int sets = kWarps >> tiling.k_shift;
        tiling.row_tiles = ceil_div(product.matrix.rows, shape.output_rows(product) * sets);
        tiling.column_tiles = product.pairs_per_row ? args.groups.most() : ceil_div(args.tokens, shape.columns());
        tiling.slabs = std::max(1, ceil_div(row_bytes, slab_bytes));
        tiling.row_stride = tiling.slabs > 1 ? slab_bytes + skew : row_bytes;
        // An odd multiple of 16 makes no bank conflicts.
        tiling.run_stride = (round_up(shape.run() * tiling.row_stride, 16) + skew) | 16;
        const size_t one_slab = size_t(sets) * 8 * tiling.run_stride;
        tiling.depth = tiling.slabs > 1 && 2 * one_slab + 1024 <= liked ? 2 : 1;
        blocks += tiling.row_tiles * tiling.column_tiles;
        bytes = std::max(bytes, tiling.depth * one_slab + 16); // a format may read one word too far
    }
    return {{blocks}, 32 * kWarps, NarrowShape::kHeaderBytes + bytes};
}

} // namespace

int narrow_group_size(int pairs, int experts) {
    return pairs <= 5 * experts ? 8 : pairs <= 12 * experts ? 16 : 32;
}

Grid configure(NarrowArgs & args, const Device & device) {
    args.shape = best_shape(args, device);
    Grid grid = tile(args, device);
    if (grid.shared_bytes > device.shared_bytes && args.shape.row_tiles == 4) {
        args.shape.row_tiles = 2;
        grid = tile(args, device);
    }
    return grid.shared_bytes <= device.shared_bytes ? grid : refuse("the rows do not fit in shared memory");
}

} // namespace flashrt::batched
