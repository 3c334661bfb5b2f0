// The kernels of a recurrent mixer. They round as stock's kernels for one token do, and update the state in place.
//
// A few steps of each sequence take one kernel, ShortArgs. More take ConvolveArgs and ScanArgs, which fill the GPU.
#pragma once

#include "core/device.h"
#include "plan/recurrent.h"

namespace flashrt::recurrent {

constexpr int kKeySize = RecurrentPlan::kKeySize, kTaps = RecurrentPlan::kTaps;
constexpr int kColumnThreads = 4; // eight lanes share two columns

struct MixerArgs : RecurrentPlan {
    float * moved = nullptr; // [sequences]: the states that do not start from a row of their own; optional
    float * read = nullptr;  // [tokens][columns]: what the queries read, before the norm and the gate
    bool early = false;      // the kernel before writes neither weights nor states, and has waited for those that do
};

// Copies what one sequence starts from and another may overwrite: `sources`, each history, and the moved states.
struct SaveArgs : MixerArgs {
    static constexpr int kThreads = 256, kBlocks = 16;

    int32_t * saved_sources;
    float * saved_history; // null if it is gathered already
};
Grid configure(SaveArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const SaveArgs & args);

// A block takes 128 columns of one sequence. With no `read`, they are a head, and it ends with the norm and the gate.
struct ShortArgs : MixerArgs {
    static constexpr int kColumns = 128, kMostSteps = 8;

    // What a block holds of one token.
    struct Step {
        float channels[3][kKeySize]; // queries, keys and values
        float gates[kColumns / 32][2];
    };

    // For each group, where the history is not gathered: the last block to read it writes the new one.
    unsigned * readers;
};
Grid configure(ShortArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ShortArgs & args);

// A block takes 128 channels through a chunk of steps.
struct ConvolveArgs : MixerArgs {
    static constexpr int kChunk = 16;

    float * convolved; // [tokens][channels]
};
Grid configure(ConvolveArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ConvolveArgs & args);

// A block takes 32 columns through all steps.
struct ScanArgs : ConvolveArgs {
    static constexpr int kColumns = 32;
};
Grid configure(ScanArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ScanArgs & args);

} // namespace flashrt::recurrent
