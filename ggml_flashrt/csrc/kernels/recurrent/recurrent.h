// The kernels of a recurrent mixer. They round as stock's kernels for one token do, and update the state in place.
//
// A few steps of each sequence take one kernel, ShortArgs. More take ConvolveArgs and ScanArgs, which fill the GPU.
// In prefill, FoldArgs and ChunkScanArgs stand for the scan. They round otherwise, and use the tensor cores.
#pragma once

#include <algorithm>
#include <cstdint>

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

// A block takes 128 columns of one sequence, or 32. With no `read`, they are a head, and it ends with the norm and the
// gate. Mamba-2's gate comes before its norm, so `read` has had it.
struct ShortArgs : MixerArgs {
    static constexpr int kColumns = 128, kMostSteps = 8;

    // What a block holds of one token.
    struct Step {
        float channels[4][kKeySize]; // queries, keys, values, and Mamba-2's gate
        float gates[kColumns / 32][2];
    };

    // For each group, where the history is not gathered: the last block to read it writes the new one.
    unsigned * readers;
    int block_columns = kColumns;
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

// A sequence's steps in chunks. Each state that the host keeps ends one, so the last few chunks have a single step.
struct ChunkArgs : ConvolveArgs {
    // A row for each step, as high and low BF16 halves. The padding spreads the banks.
    template <int kWidth>
    struct alignas(16) Matrix {
        uint16_t halves[2][kChunk][kWidth + 8];
    };

    struct Group {
        Matrix<kKeySize> keys, queries;
    };

    // What a head makes of a chunk's residuals. chunks.cu has the algebra.
    struct Head {
        Matrix<kChunk> to_state, to_read;
        float decays[kChunk]; // from the chunk's start up to each step
    };

    Group * group_tiles = nullptr; // [sequences][chunks][groups]
    Head * head_tiles = nullptr;   // [sequences][chunks][heads]

    constexpr int single_steps() const { return std::min(snapshots, steps()) - 1; }
    constexpr int chunks() const { return ceil_div(steps() - single_steps(), kChunk) + single_steps(); }
    constexpr int chunk_start(int chunk) const {
        return std::min(chunk * kChunk, steps() - std::min(chunks() - chunk, single_steps()));
    }
};

// A block writes the tiles of one chunk for a group and its heads.
struct FoldArgs : ChunkArgs {
    static constexpr int kThreads = 128;
};
Grid configure(FoldArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const FoldArgs & args);

// Four warps take 16 columns through all chunks, each with a part of the keys.
struct ChunkScanArgs : ChunkArgs {
    static constexpr int kColumns = 32, kParts = 4, kWarps = kColumns / 16 * kParts;
    static constexpr size_t kRoom = 88 << 10;
};
Grid configure(ChunkScanArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ChunkScanArgs & args);

} // namespace flashrt::recurrent
