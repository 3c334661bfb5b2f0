// Attention over a cache, for one query of each sequence or for many.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "plan/heads.h"

namespace flashrt {

// How cells are shared out among blocks, and summed. All forms but mma_f32 have the bits of one of stock's kernels,
// provided that the count is stock's too. All but the last are for a lone query. `vector_bf16` and `vector_quants` read
// the cache in its own type, and the others as F16.
struct Splitting {
    enum Form { none, vector, vector_bf16, vector_quants, mma_f16, mma_f32, mma_rows };

    static constexpr int kTileCells = 128, kMmaHeads = 8;
    static constexpr int kTileRows = 64, kRowTileCells = 64; // of mma_rows, whose rows are queries times `group_heads`

    Form form = none;
    int count = 0; // of a head's splits; for mma_rows, of all stock's blocks
    int group_heads = 0;

    constexpr bool is_vector() const { return form >= vector && form <= vector_quants; }
    static constexpr int mma_tile_cells(int head_size) { return head_size > 128 ? 64 : kTileCells; }
};

// A part of a later layer's cache, to be fetched into L2 while the short kernels in between leave DRAM idle.
struct ReadAhead {
    static constexpr int kPieceBytes = 16 << 10;

    const char *k = nullptr, *v = nullptr;
    int pieces = 0; // of each
};

struct AttentionPlan {
    static constexpr int kPaddedCells = 256;

    int head_size;
    int heads, kv_heads, sequences;
    int cells; // with a mask, its columns, and a multiple of kPaddedCells
    float scale;
    const float * q;
    size_t q_head_stride, q_sequence_stride; // in values
    KvCache k, v;
    const uint16_t * mask; // F16, added to the scores; optional
    size_t mask_stride;
    const int32_t * rows; // [sequences][cells]: each column's cell in a unified cache; optional
    const float * sinks;  // optional
    float * out;          // [sequences][queries][heads][head_size]
    int queries = 1;      // of each sequence
    size_t q_query_stride = 0, mask_query_stride = 0;
    Splitting splitting;           // stock's, where the window may want it
    bool mask_is_input = false;    // no kernel writes it
    bool overwrites_input = false; // `out` shares memory with `q`
    float cap = 0;                 // if set, a scaled score s becomes cap * tanh(s)
    ReadAhead ahead;               // only for a lone query

    constexpr bool reads_f16() const { return k.type == GGML_TYPE_F16 && v.type == GGML_TYPE_F16; }

    // The MMA forms of a lone query take this many groups of heads.
    constexpr int head_groups() const { return kv_heads * ceil_div(heads / kv_heads, Splitting::kMmaHeads); }
};

// One token's attention that also does the work of the qkrope stage before it.
struct JoinedHeads {
    AttentionPlan attention;
    HeadsPlan heads;       // of Q, K and V, in that order
    int lanes[3];          // those of the window's heads that they are
    int64_t first_rows[2]; // the rows of the K and the V cache that are cell 0
};

} // namespace flashrt
