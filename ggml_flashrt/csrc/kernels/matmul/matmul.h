// Products of two tokens and more: BF16 activations on tensor cores, F32 sums.
//
// The order of a sum depends on the matrix alone, so a token's result does not depend on its batch.
#pragma once

#include "kernels/moe/groups.h"
#include "plan/activation.h"

namespace flashrt::batched {

// Norms rows if asked to, and stages them. With `routing.groups.pairs`, it also routes and groups the tokens,
// which is all that it does for a width of zero.
struct StageArgs {
    static constexpr int kRowThreads = 256;

    const float * x;
    int width, rows;
    Norm norm;
    float * normed; // optional; may be `x`
    Bf16 * staged;
    Routing routing;
    bool constant;
    bool wide;
    Fp8Rows fp8;

    // That a thread holds at once. A normed row must fit in those.
    constexpr int quads() const { return norm.weight && width > 8 * kRowThreads ? kMaxNormWidth / 4 / kRowThreads : 2; }
};
Grid configure(StageArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const StageArgs & args);

// One matrix times staged rows, or with `up`, two of the same format. The output has a row for each token, or each
// pair.
struct Product {
    Weights matrix, up;
    const Bf16 * in = nullptr;
    int pairs_per_row = 0; // 0 for a dense matrix; else how many pairs share an input row
    Merge merge;           // `out` is optional
    Activation activation;
    Bf16 * staged = nullptr;            // of an activation's output; optional
    const float * in_scales = nullptr;  // only for the exact matmul
    const uint8_t * fp8_copies[2] = {}; // of the matrix and of up, only for the FP8 matmul
    Fp8Rows staged_fp8;
};

// One launch. Its products come first, and but for FP8 they have one format.
struct MatmulArgs {
    Product products[3];
    int tokens = 0;
    Groups groups;
    bool constant = false;
    // The kernel before is a matmul over the same groups. It has waited for all that came earlier, groups and weights
    // included, before it lets this one start.
    bool follows_matmul = false;
    bool beside_matmul = false; // and this one reads nothing that it writes, so the two may run side by side

    constexpr Format format() const { return products[0].matrix.format; }
};

} // namespace flashrt::batched
