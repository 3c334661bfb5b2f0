// Runs a row program, with stock's bits. A block takes one piece of the values, or a few that fit a warp each.
#pragma once

#include "core/device.h"
#include "plan/program.h"

namespace flashrt {

struct ProgramArgs : RowsPlan {
    static constexpr int kMostThreads = 1024, kShortPieces = 4;

    // What configure finds:
    int piece = 0, piece_threads = 0;
};
Grid configure(ProgramArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ProgramArgs & args);

// Clears memory. The kernel after it starts only then.
struct ZeroArgs {
    void * data;
    size_t bytes;
};
Grid configure(ZeroArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ZeroArgs & args);

} // namespace flashrt
