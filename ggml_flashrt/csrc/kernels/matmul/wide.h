// The matmuls for more than 128 tokens. They need Hopper.
//
// A block stays on its SM, and works through tiles of 256 weight rows by up to 128 tokens.
#pragma once

#include "kernels/matmul/matmul.h"

namespace flashrt::batched {

struct WideTiling : MatmulArgs {
    static constexpr int kTileRows = 256;
    static constexpr int kColumnStep = 32; // finer steps lose more to the instruction cache than they save
    static constexpr int kThreads = 384, kMostTiles = 384; // for one block
    static constexpr size_t kSharedBytes = 227 << 10;

    int dense_columns = kWideGroup; // tokens in a tile of a dense product

    static constexpr int output_rows(const Product & product) { return product.up.data ? kTileRows / 2 : kTileRows; }
    static constexpr int row_tiles(const Product & product) {
        return ceil_div(product.matrix.rows, output_rows(product));
    }

    // The copy engine takes this many rows as one, so that each starts on 16 bytes.
    static constexpr int rows_together(int alignment) { return alignment < 4 ? 8 : 4; }
};
Grid configure(WideTiling & args, const Device & device);

// With BF16 activations. Outputs are aligned to 16 bytes.
struct WideArgs : WideTiling {};
void launch(const Queue & queue, const Grid & grid, const WideArgs & args);

// Compiled for each format apart.
template <typename F>
void launch_wide(const Queue & queue, const Grid & grid, const WideArgs & args);

} // namespace flashrt::batched
