// The matmul for more than 128 tokens on a GPU without wgmma. Its operands lie as the wide matmul's do.
#pragma once

#include "kernels/matmul/matmul.h"

namespace flashrt::batched {

// A block multiplies kRows weight rows by up to `columns` tokens. For a GLU, the second half of the rows is up's.
struct TiledArgs : MatmulArgs {
    static constexpr int kWarps = 8, kRows = 16 * kWarps, kFewColumns = 32, kManyColumns = 64;
    static constexpr size_t kRoom = 49 << 10; // two blocks fit the 100 KiB of a GeForce card's SM

    int columns = kManyColumns;
    int first_blocks[3] = {}; // of each product

    static constexpr int output_rows(const Product & product) { return product.up.data ? kRows / 2 : kRows; }
    static constexpr int row_tiles(const Product & product) {
        return ceil_div(product.matrix.rows, output_rows(product));
    }
    constexpr int column_tiles(const Product & product) const {
        return product.pairs_per_row ? groups.most() : ceil_div(tokens, columns);
    }
};
Grid configure(TiledArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const TiledArgs & args);

// The group size that suits it.
int tiled_group_size(int pairs, int experts);

// Compiled for each format apart.
template <typename F>
void launch_tiled(const Queue & queue, const Grid & grid, const TiledArgs & args);

} // namespace flashrt::batched
