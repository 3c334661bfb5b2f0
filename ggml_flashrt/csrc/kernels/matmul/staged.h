// Kernels that also stage the rows that they make, which saves the matmul a launch of `StageArgs`. The bits are the
// same.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/matmul/library.h"
#include "kernels/rows/program.h"

namespace flashrt::batched {

// Only these kernels take a shifted norm, or stage rows in their own order. They do not route.
struct Staging : StageArgs {
    static constexpr int kMostThreads = ProgramArgs::kMostThreads;

    NormShift shift;
    bool in_order = false;

    constexpr bool is_plain() const { return !shift.bias && !shift.centers && !in_order; }
};

// With a norm, a block makes one row.
template <typename Maker>
struct Staged : Maker {
    Staging staging;
};

Grid configure(Staged<ProgramArgs> & args, const Device & device); // its `out` is optional
Grid configure(Staged<attention::JoinArgs> & args, const Device & device);
Grid configure(Staged<attention::UnmaskedArgs> & args, const Device & device);
Grid configure(Staged<CombineArgs> & args, const Device & device);
Grid configure(Staged<FinishArgs> & args, const Device & device); // of one product
void launch(const Queue & queue, const Grid & grid, const Staged<ProgramArgs> & args);
void launch(const Queue & queue, const Grid & grid, const Staged<attention::JoinArgs> & args);
void launch(const Queue & queue, const Grid & grid, const Staged<attention::UnmaskedArgs> & args);
void launch(const Queue & queue, const Grid & grid, const Staged<CombineArgs> & args);
void launch(const Queue & queue, const Grid & grid, const Staged<FinishArgs> & args);

} // namespace flashrt::batched
