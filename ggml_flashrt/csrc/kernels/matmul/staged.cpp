#include "kernels/matmul/staged.h"

#include <algorithm>
#include <climits>

namespace flashrt::batched {

// A thread takes a quad, or two of a long row that has a norm.
static Grid by_rows(const Staging & staging) {
    if (size_t(staging.rows) * staging.width > INT_MAX) {
        return refuse("there are too many values to stage");
    }
    const int quads = staging.width / 4;
    const int threads = std::min<int>(round_up(quads, 32), staging.norm.weight ? Staging::kMostThreads : 256);
    return {{staging.rows, staging.norm.weight ? 1 : ceil_div(quads, threads)}, threads};
}

Grid configure(Staged<ProgramArgs> & args, const Device & device) {
    const Staging & staging = args.staging;
    if (!staging.norm.weight) {
        return configure(static_cast<ProgramArgs &>(args), device);
    }
    const auto rotates = [](const RowStep & step) { return step.op == RowStep::rotate; };
    if ((args.width && args.width != staging.width) || args.overwrites_operand ||
        std::any_of(args.steps, args.steps + args.count, rotates)) {
        return refuse("the program cannot go row by row");
    }
    Grid grid = by_rows(staging);
    args.piece = staging.width;
    args.piece_threads = grid.threads = std::max(grid.threads, 64); // a piece of one warp would share its block
    return grid;
}

Grid configure(Staged<attention::JoinArgs> & args, const Device & device) {
    const Grid grid = configure(static_cast<attention::JoinArgs &>(args), device);
    return args.staging.norm.weight || grid.blocks.y > 1 ? refuse("no block of the join has a whole row") : grid;
}

Grid configure(Staged<attention::UnmaskedArgs> & args, const Device & device) {
    const Grid grid = configure(static_cast<attention::UnmaskedArgs &>(args), device);
    return args.staging.norm.weight || by_rows(args.staging).refusal ? refuse("no block has a whole row") : grid;
}

Grid configure(Staged<CombineArgs> & args, const Device &) {
    return args.width == args.staging.width ? by_rows(args.staging) : refuse("the rows are cut otherwise");
}

Grid configure(Staged<FinishArgs> & args, const Device &) {
    const bool suits = args.count == 1 && args.products[0].matrix.rows == args.staging.width;
    return suits ? by_rows(args.staging) : refuse("the rows are cut otherwise");
}

} // namespace flashrt::batched
