// Attention for two tokens and more.
#pragma once

#include "plan/attention.h"

namespace flashrt::attention {

// The most that a block takes of shared memory, but for the prefill that needs Hopper.
constexpr size_t kSharedBytes = 96 << 10;

// Why no kernel can read this cache on this GPU, or null.
const char * cache_refusal(const AttentionPlan & plan, const Device & device);

// One query for each sequence, in splits of the cells.
struct SplitArgs : AttentionPlan {
    static constexpr int kSplitCells = kPaddedCells; // fixed, so that a sequence's sums do not depend on the others
    static constexpr int kWarps = 4, kGroupHeads = 8;

    // Scratch, [sequences][heads][splits]: each split's unnormalized output, and its largest score and sum.
    float * partial_out = nullptr;
    float * partial_stats = nullptr;

    constexpr int splits() const { return cells / kSplitCells; }
    constexpr size_t partials() const { return size_t(sequences) * heads * splits(); }
};
Grid configure(SplitArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const SplitArgs & args);

// Joins those splits, kJoinedSplits at a time. The last pass writes the output.
struct JoinArgs : SplitArgs {
    static constexpr int kJoinedSplits = 16;

    int stride; // between the splits that hold an earlier pass's results
};
Grid configure(JoinArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const JoinArgs & args);

// Prefill passes over the tiles of cells that the mask hides.
struct TiledArgs : AttentionPlan {
    static constexpr int kTileCells = Splitting::kRowTileCells, kMostTiles = 8192;

    constexpr int tiles() const { return cells / kTileCells; }
};

// Prefill with stock's bits.
struct ExactPrefillArgs : TiledArgs {};
Grid configure(ExactPrefillArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ExactPrefillArgs & args);

// Prefill on Hopper.
struct PrefillArgs : TiledArgs {
    static constexpr int kRunRows = 128;
    static constexpr size_t kSharedBytes = 227 << 10;

    // Scratch, [sequences][runs][tiles + 1]: the tiles of cells that each run of queries can see.
    uint16_t * tile_lists = nullptr;

    constexpr int run_queries() const { return kRunRows / (heads / kv_heads); }
    constexpr int runs() const { return ceil_div(queries, run_queries()); }
};
Grid configure(PrefillArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const PrefillArgs & args);

// Makes those lists.
struct ListArgs : PrefillArgs {
    static constexpr int kThreads = 1024;
};
Grid configure(ListArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ListArgs & args);

} // namespace flashrt::attention
