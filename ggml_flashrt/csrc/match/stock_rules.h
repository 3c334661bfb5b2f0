// What stock's CUDA backend fuses, and how it rounds, where that decides what an exact window may take.
#pragma once

#include <array>
#include <optional>

#include "match/walk.h"

namespace flashrt {

// Why stock sums one token of this product in another order than its usual vector kernels do, or null.
const char * stock_leaves_vector_order(Tensor product, const Device & device);

// Whether it multiplies this node on FP4 tensor cores, as it does on Blackwell above the sizes of its vector kernels.
bool stock_has_native_fp4(Tensor node, const Device & device);

// Whether its kernels can apply these weights' scale.
bool stock_fuses_scale(Tensor weight);

// Whether its vector kernel takes the nodes from `first` to `glu`, the last one taken, as gate, up and GLU.
bool stock_fuses_glu(const Walk & walk, int first, Tensor glu);

// The last node of those, if the site's first is such a gate. The overlay is not offered them. Otherwise the first.
int end_of_stock_glu(Site site);

// Why stock's GLU would not have the bits of ours, which forms fma(sum, scale, bias), or null.
const char * stock_rounds_glu_otherwise(const Weights & gate, const Weights & up, const Activation & activation,
                                        bool fused);

// Whether its norm loads four of these values at once. Otherwise it sums in another order.
bool stock_norms_by_quads(Tensor in);

// Whether the last three nodes taken are a norm, its weight and an ADD that it rounds together with that.
bool stock_fuses_norm_and_add(const Walk & walk);

// Whether a kernel of stock's that starts with row-wise nodes may go on from `last` to `next`, which may be null.
bool stock_may_fuse(Tensor last, Tensor next);

// Whether stock's result for a token of this node, in a step of up to 128, may depend on the other tokens.
bool stock_depends_on_width(Tensor node);

// Whether its fused top-k is compiled for this many experts. With any other count it sorts, and rounds otherwise.
bool stock_has_top_k(int experts);

// Whether its MMQ kernel leaves each row of these experts to one SM. A split row has another sum.
bool stock_sums_rows_whole(const FfnPlan & ffn, const Device & device);

// All that stock's choice of attention kernel and its splits depend on, among the nodes that a matcher takes.
using SplittingKey = std::array<int, 11>;
SplittingKey splitting_key(const AttentionPlan & plan);

// One of the launches of stock's attention.
struct StockLaunch {
    const char * name; // mangled
    int blocks_x, blocks_y, threads_x, threads_y;
    size_t shared_bytes;
};

// How that kernel splits the cells: of no form if we do not have its bits, and nothing if its name cannot be read.
std::optional<Splitting> read_splitting(const StockLaunch & launch, const AttentionPlan & plan);

} // namespace flashrt
