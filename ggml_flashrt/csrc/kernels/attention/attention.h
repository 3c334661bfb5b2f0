// Attention for two tokens and more.
#pragma once

#include "plan/attention.h"

namespace flashrt::attention {

// The most that a block takes of shared memory, but for the prefill that needs Hopper.
constexpr size_t kSharedBytes = 96 << 10;

// Why no kernel can read this cache on this GPU, or null.
const char * cache_refusal(const AttentionPlan & plan, const Device & device);

// A batch of up to 128 tokens is taken in splits of the cells.
struct PartialArgs : AttentionPlan {
    // With one query for each sequence it is fixed, so that a sequence's sums do not depend on the others.
    int split_cells = 0, splits = 0;

    // Scratch, [rows of the output][splits]: each split's unnormalized output, and its largest score and sum.
    float * partial_out = nullptr;
    float * partial_stats = nullptr;

    constexpr int out_rows() const { return sequences * queries * heads; }
};

// One query for each sequence, on a plain cache.
struct SplitArgs : PartialArgs {
    static constexpr int kSplitCells = kPaddedCells;
    static constexpr int kWarps = 4, kGroupHeads = 8;
};
Grid configure(SplitArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const SplitArgs & args);

// A few queries for each sequence, on any cache.
struct QueriesArgs : PartialArgs {
    static constexpr int kTileCells = 64, kMostQueries = 8; // of a block

    bool invariant = false; // the splits are fixed for any number of queries

    // What configure finds: a block's share of a KV head's query heads and of the queries, and how many blocks those
    // make.
    int group_heads = 0, run_queries = 0, passes = 0, runs = 0;

    static constexpr int most_rows(int head_size) { return head_size > 128 ? 4096 / head_size : 32; }
    static constexpr size_t room(int head_size) { return head_size > 256 ? 152 << 10 : kSharedBytes; }
};
Grid configure(QueriesArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const QueriesArgs & args);

// Joins those splits. A warp takes kFan of them, and a team of up to kFan warps their results. The last pass writes the
// output.
struct JoinArgs : PartialArgs {
    static constexpr int kFan = 16, kPassSplits = kFan * kFan, kLeastWarps = 4;

    int stride;           // between the splits that hold an earlier pass's results
    float * joined_stats; // scratch like `partial_stats`, for the next pass
    int team = 0;         // configure finds it

    constexpr int slices() const { return ceil_div(head_size, 128); } // of a row, each for a team
};
Grid configure(JoinArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const JoinArgs & args);

// Many queries that see every cell, as in a vision tower.
struct UnmaskedArgs : AttentionPlan {
    static constexpr int kHeadSize = 72, kQueries = 64, kThreads = 2 * kQueries, kMostCells = 1024;
};
Grid configure(UnmaskedArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const UnmaskedArgs & args);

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
    static constexpr size_t kSharedBytes = 227 << 10;

    // Scratch, [sequences][runs][tiles + 1]: the tiles of cells that each run of queries can see.
    uint16_t * tile_lists = nullptr;

    constexpr int run_rows() const { return head_size > 128 ? 64 : 128; }
    constexpr int run_queries() const { return run_rows() / (heads / kv_heads); }
    constexpr int runs() const { return ceil_div(queries, run_queries()); }
};
Grid configure(PrefillArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const PrefillArgs & args);

struct WidePrefillArgs : PrefillArgs {
    static constexpr int kHeadSize = 256;
};
void launch(const Queue & queue, const Grid & grid, const WidePrefillArgs & args);

// Makes those lists.
struct ListArgs : PrefillArgs {
    static constexpr int kThreads = 1024;
};
Grid configure(ListArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const ListArgs & args);

} // namespace flashrt::attention
