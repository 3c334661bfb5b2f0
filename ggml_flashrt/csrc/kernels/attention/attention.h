// Attention on tensor cores over an F16 cache: decode, with one query for each sequence, and prefill.
#pragma once

#include <cstdint>

#include "core/device.h"

namespace flashrt {

// An F16 cache, as [sequence][cell][KV head][head_size] in any order of strides, which are in bytes.
struct KvCache {
    const char * data;
    size_t cell_stride, head_stride, sequence_stride;
};

// How cells are shared out among blocks, and summed. All forms but mma_f32 have the bits of one of stock's kernels,
// provided that the count is stock's too. The first three are for a lone query.
struct Splitting {
    enum Form { none, vector, mma_f16, mma_f32, mma_rows };

    static constexpr int kTileCells = 128, kMmaHeads = 8, kMostSplits = 640;
    static constexpr int kTileRows = 64;             // of mma_rows: some queries times `group_heads`
    static constexpr size_t kSharedBytes = 96 << 10; // at most, for a block

    Form form = none;
    int count = 0; // of a head's splits; for mma_rows, of all stock's blocks
    int group_heads = 0;
};

// A part of a later layer's cache, to be fetched into L2 while the short kernels in between leave DRAM idle.
struct ReadAhead {
    static constexpr int kPieceBytes = 16 << 10;

    const char *k = nullptr, *v = nullptr;
    int pieces = 0; // of each
};

struct AttentionArgs {
    static constexpr int kSplitCells = 256; // fixed, so that a sequence's sums do not depend on the others
    static constexpr int kLongCells = 4096; // from here on, a lone query's time goes to streaming the cache
    static constexpr int kTileCells = 64, kMostTiles = 8192, kRunRows = 128;

    int head_size; // 64 or 128
    int heads, kv_heads, sequences;
    int cells; // mask columns; a multiple of kSplitCells
    float scale;
    const float * q;
    size_t q_head_stride, q_sequence_stride; // in values
    KvCache k, v;
    const uint16_t * mask; // F16, added to the scores
    size_t mask_stride;
    const int32_t * rows; // [sequences][cells]: each column's cell in a unified cache; optional
    const float * sinks;  // optional
    float * out;          // [sequences][queries][heads][head_size]
    int queries = 1;      // of each sequence
    size_t q_query_stride = 0, mask_query_stride = 0;
    Splitting splitting;
    bool mask_is_input = false; // no kernel writes it
    ReadAhead ahead;            // only for a lone query

    // Decode's scratch, [sequences][heads][splits]: each split's unnormalized output, and its largest score and sum.
    float * partial_out = nullptr;
    float * partial_stats = nullptr;

    constexpr int splits() const { return cells / kSplitCells; }
    constexpr size_t partials() const { return size_t(sequences) * heads * splits(); }

    // The MMA forms of a lone query take this many groups of heads.
    constexpr int head_groups() const { return kv_heads * ceil_div(heads / kv_heads, Splitting::kMmaHeads); }

    constexpr int row_groups() const { return kv_heads * ceil_div(heads / kv_heads, splitting.group_heads); }
    constexpr int row_runs() const { return ceil_div(queries, Splitting::kTileRows / splitting.group_heads); }

    // Prefill's scratch, [sequences][runs][tiles + 1]: the tiles of cells that each run of queries can see.
    uint16_t * tile_lists = nullptr;

    constexpr int run_queries() const { return kRunRows / (heads / kv_heads); }
    constexpr int runs() const { return ceil_div(queries, run_queries()); }
    constexpr int tiles() const { return cells / kTileCells; }
};

void attend(const Queue & queue, const AttentionArgs & args);

// Prefill with stock's bits.
void attend_exactly(const Queue & queue, const AttentionArgs & args);

// Needs Hopper.
void attend_prefill(const Queue & queue, const AttentionArgs & args);

} // namespace flashrt
