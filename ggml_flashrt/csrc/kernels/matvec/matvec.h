// Products of one token. They give stock's bits; docs/numerics.md lists the orders they keep.
#pragma once

#include "kernels/matvec/share.h"

namespace flashrt::one_token {

// Prepares the input in a kernel of its own, for a row that an output overwrites.
struct PrepareArgs {
    Input input; // `normed` may be `x`
    char * prepared;
    bool constant;
};
Grid configure(PrepareArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const PrepareArgs & args);

// Up to three matrices times one row, or `slots` experts of one matrix, each times its own row or the same one.
struct MatvecArgs {
    Input input;
    Share share;
    Merge merges[kMostParts];
    const int32_t * ids = nullptr;
    int slots = 1;
    int input_stride = 0;
    bool constant = false;

    void add(const Weights & weights) {
        if (weights.data) {
            share.add(weights, ids != nullptr, input.layout.place(weights));
        }
    }
};
Grid configure(MatvecArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const MatvecArgs & args);

} // namespace flashrt::one_token
