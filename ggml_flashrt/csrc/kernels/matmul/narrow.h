// The matmul for up to 128 tokens.
#pragma once

#include "kernels/matmul/matmul.h"

namespace flashrt::batched {

// A warp multiplies row_tiles x 16 weight rows by column_tiles x 8 tokens. For a GLU, the second half of them is up's.
struct NarrowShape {
    static constexpr int kWarps = 8, kHeaderBytes = 256;

    int row_tiles, column_tiles;

    constexpr int run() const { return 2 * row_tiles; } // neighbouring rows that a lane takes
    constexpr int rows() const { return 8 * run(); }
    constexpr int columns() const { return 8 * column_tiles; }
    constexpr int sum_stride() const { return rows() + 4; }
    constexpr int warp_sums() const { return sum_stride() * columns(); }
    constexpr int output_rows(const Product & product) const { return product.up.data ? rows() / 2 : rows(); }

    // Registers limit the rows beside many columns.
    static constexpr int most_row_tiles(int of_format, int column_tiles) {
        return column_tiles == 4 && of_format > 2 ? 2 : of_format;
    }
};

// How a product is cut into blocks, and how a block's rows lie in shared memory.
struct NarrowTiling {
    int first_block = 0;
    int k_shift = 0; // 1 << k_shift warps share rows; it follows from the width alone
    int row_tiles = 0, column_tiles = 0;
    int slabs = 1; // of a row, each with a chunk for every warp
    int depth = 1; // slabs in flight
    int row_stride = 0, run_stride = 0;
};

struct NarrowArgs : MatmulArgs {
    NarrowShape shape = {};
    NarrowTiling tilings[3];
};
Grid configure(NarrowArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const NarrowArgs & args);

// The group size that suits it.
int narrow_group_size(int pairs, int experts);

// Compiled for each format apart.
template <typename F>
void launch_narrow(const Queue & queue, const Grid & grid, const NarrowArgs & args);

} // namespace flashrt::batched
