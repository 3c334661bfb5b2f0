// Dense BF16 products by the host's cuBLAS, and what our own matmuls would do in their epilogue.
#pragma once

#include "kernels/matmul/matmul.h"

namespace flashrt::batched {

// Staged rows are in their own order here. The runtime hands this to the host.
struct LibraryArgs {
    Weights matrix;
    const Bf16 * in;
    int tokens;
    float * sums;
};
Grid configure(LibraryArgs & args, const Device & device);

// From the sums of up to three products to their outputs.
struct FinishArgs {
    static constexpr int kThreads = 256;

    int tokens = 0, count = 0;
    Product products[3];
    const float * sums[3][2] = {}; // of each matrix and its up
};
Grid configure(FinishArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const FinishArgs & args);

} // namespace flashrt::batched
