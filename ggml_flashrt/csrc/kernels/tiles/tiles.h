// The one-token kernels for small NVFP4 products, with stock's bits.
//
// A launch of a few microseconds is bound by fetching its instructions and arguments. So these know one format and one
// tile of rows for each SM, and refuse all else, which goes to the kernels of matvec/ and moe/.
//
//   shared memory:  header | input | weights | two totals for each block of them
#pragma once

#include "kernels/moe/ffn.h"

namespace flashrt::tiles {

using one_token::Input;
using one_token::kThreads;
using one_token::kWarps;
using TileFormat = formats::nvfp4;

constexpr int kRowLanes = 4; // that finish one row's sum
constexpr int kHeaderBytes = 384;
constexpr int kBlockBytes = TileFormat::kBlockBytes;

// Up to three matrices times one row. With an activation, the first two are gate and up, and have the first merge.
struct MatvecArgs {
    Input input;
    Weights matrices[3];
    Merge merges[3];
    bool constant = false;
    Activation activation;

    // What configure finds:
    int tile_rows = 0;
    int ends[3] = {}; // of each matrix's tiles
};
Grid configure(MatvecArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const MatvecArgs & args);

// What the GLU kernel hands to the down kernel, for each slot and then for the shared expert.
struct alignas(16) Slot {
    int32_t expert;
    float weight, scale, gate;
};

// As one_token::GluArgs, for an input that is not normed.
struct GluArgs {
    Input input;
    Weights shared[2], routed[2]; // gate, up
    Activation activation;
    one_token::RouteSource route;
    const float * down_scales[2]; // of the shared expert, and of the routed ones; optional
    Slot * slots;
    float * hidden;
    bool constant;

    int shared_rows = 0, routed_rows = 0; // of a block; configure finds them
};
Grid configure(GluArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const GluArgs & args);

// The shared and the routed down projection, their weighted sum and the residual.
struct DownArgs {
    const float * hidden;
    const Slot * chosen;
    int slots;
    Weights shared, routed;
    Rescale rescale;
    Merge merge;
    bool constant;

    constexpr int parts() const { return slots + (shared.data != nullptr); }
    constexpr int blocks() const { return shared.blocks() + slots * routed.blocks(); }
};
Grid configure(DownArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const DownArgs & args);

} // namespace flashrt::tiles
