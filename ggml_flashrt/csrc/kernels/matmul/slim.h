// Dense products of up to 128 tokens whose weights need no decoding: BF16, or FP8 copies. It needs Hopper.
//
// A block takes 64 rows. Where those would leave SMs idle, the blocks of a cluster share the rows' width among them.
#pragma once

#include "kernels/matmul/matmul.h"

namespace flashrt::batched {

// BF16 rows are staged in their own order.
struct SlimArgs : MatmulArgs {
    static constexpr int kTileRows = 64, kStepBytes = 128, kMostStages = 16, kThreads = 160;
    static constexpr int kGroupColumns = 8, kTotalStride = kTileRows + 4, kBarrierBytes = 512;

    // What configure finds:
    int first_tiles[3] = {};
    int columns = 0, column_tiles = 0;
    int split_steps = 0; // of each block of a cluster
    int stages = 0;

    constexpr int row_bytes() const { return products[0].matrix.width * (products[0].matrix.fp8 ? 1 : 2); }
    constexpr int steps() const { return ceil_div(row_bytes(), kStepBytes); }

    static constexpr bool runs_on(const Device & device) {
        return device.wgmma && device.shared_bytes >= size_t(device.tuning.slim_bytes);
    }
    static constexpr int stage_bytes(int columns) { return (kTileRows + columns) * kStepBytes; }
    static constexpr int output_rows(const Product & product) { return product.up.data ? kTileRows / 2 : kTileRows; }
};
Grid configure(SlimArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const SlimArgs & args);

} // namespace flashrt::batched
