#include "kernels/tiles/tiles.h"

#include <algorithm>

namespace flashrt::tiles {
namespace {

constexpr int kMostRows = kThreads / kRowLanes;
constexpr Grid kUnsuited = refuse("the product is not small, or not NVFP4");

bool suits(const Weights & weights) {
    return !weights.data || weights.format == TileFormat::kType;
}

// Copies start on 16 bytes if they have a multiple of this many rows.
int row_step(const Weights & weights) {
    return weights.row_bytes % 16 ? 4 : 1;
}

bool aligns_experts(const Weights & weights) {
    return weights.rows % row_step(weights) == 0;
}

// Every SM gets a block, since one left empty would take two of the next kernel's.
Grid holding(int input_blocks, int weight_blocks, int threads, const Device & device) {
    const size_t bytes = kHeaderBytes + input_blocks * sizeof(formats::QuantBlock) +
                         size_t(weight_blocks) * (kBlockBytes + 2 * sizeof(float));
    const bool fits = bytes <= std::min<size_t>(device.tuning.tile_bytes, device.shared_bytes);
    return fits ? Grid{{device.sm_count}, threads, bytes} : kUnsuited;
}

bool has_up(const Activation & activation) {
    return activation.kind != Activation::relu_squared;
}

} // namespace

Grid configure(MatvecArgs & args, const Device & device) {
    const Weights & first = args.matrices[0];
    const int sides = args.activation.kind ? 2 : 1;
    if (!std::all_of(args.matrices, args.matrices + 3, suits) || !has_up(args.activation)) {
        return kUnsuited;
    }
    args.tile_rows = 0;
    do {
        args.tile_rows += row_step(first);
        for (int i = 0, tiles = 0; i < 3; ++i) {
            args.ends[i] = tiles += sides == 2 && i ? 0 : ceil_div(args.matrices[i].rows, args.tile_rows);
        }
    } while (args.ends[2] > device.sm_count && args.tile_rows <= kMostRows);
    if (sides * args.tile_rows > kMostRows) {
        return kUnsuited;
    }
    const Grid grid = holding(first.blocks(), sides * args.tile_rows * first.blocks(), kThreads, device);
    return sides == 1 ? one_token::one_to_an_sm(grid, device) : grid;
}

Grid configure(GluArgs & args, const Device & device) {
    const Weights & gate = args.routed[0];
    args.shared_rows = round_up(ceil_div(args.shared[0].rows, device.sm_count), row_step(gate));
    args.routed_rows = round_up(ceil_div(gate.rows, device.sm_count), row_step(gate));
    const int rows = 2 * (args.shared_rows + args.route.gating.slots * args.routed_rows);
    const bool suited = std::all_of(args.shared, args.shared + 2, suits) && suits(gate) && suits(args.routed[1]) &&
                        aligns_experts(gate) && has_up(args.activation) && !args.route.gating.sorts &&
                        rows <= kMostRows;
    return suited ? holding(gate.blocks(), rows * gate.blocks(), kThreads + 32, device) : kUnsuited;
}

Grid configure(DownArgs & args, const Device & device) {
    const bool suited = suits(args.shared) && suits(args.routed) && aligns_experts(args.routed) && !args.shared.bias &&
                        !args.routed.bias && args.routed.rows <= kWarps * device.sm_count;
    return suited ? holding(args.blocks(), kWarps * args.blocks(), kThreads, device) : kUnsuited;
}

} // namespace flashrt::tiles
