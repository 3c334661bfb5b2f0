// Attention for one token. It can also finish the heads of Q, K and V, which takes a link out of the chain.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/attention/cache.h"

namespace flashrt::attention {

// Block (split, group, KV head) takes one split for a few heads.
struct LoneQueryArgs : AttentionPlan {
    static constexpr int kMostSplits = 640, kMostVectorHeads = 4;
    static constexpr int kVectorWarps = 16, kMmaWarps = Splitting::kMmaHeads + 2;

    // If `in` is set: Q, K and V, in that order. The kernel before then writes nothing else, and has waited for all
    // that came earlier, so the cache is read ahead of the PDL wait.
    HeadsPlan unfinished;
    int64_t first_rows[2] = {}; // the rows of the K and the V cache that are cell 0
    float * parts = nullptr;    // scratch

    // What configure finds:
    int ratio = 0, group_heads = 0; // query heads for each KV head, and in a block
    bool clustered = false;         // a group's blocks join their splits themselves
    bool takes_turns = false;       // K and V share their place in shared memory, for lack of room
    bool streams = false;           // the cache is too long to keep in L2

    // The most that a block takes of shared memory.
    static constexpr size_t room(Splitting::Form form, int head_size) {
        const bool holds_128_cells = form == Splitting::vector || form == Splitting::vector_bf16;
        return head_size * (holds_128_cells ? 2 : 1) > 256 ? 192 << 10 : kSharedBytes;
    }

    // That a block takes on a quantized cache.
    static constexpr int most_quant_heads(int head_size) { return head_size > 128 ? 2 : kMostVectorHeads; }

    // Stock's warp sums V of a quantized cache in this many chains, which take its cells in turn.
    static constexpr int quant_chains(int head_size) { return head_size == 64 ? 2 : 1; }

    // Whether the leanest kernels will do.
    constexpr bool is_plain() const { return is_plain_attention(*this) && unfinished.is_plain(); }

    // A split's result for a head: its unnormalized output, largest score and sum.
    constexpr int part_floats() const { return head_size + 4; }
    constexpr size_t all_part_floats() const { return size_t(heads) * splitting.count * part_floats(); }

    // The same for a quarter of a split: each chain's sums, each of 32 lanes' totals, and the largest score.
    constexpr int quarter_sums() const { return quant_chains(head_size) * head_size; }
    constexpr int quarter_floats() const { return quarter_sums() + 36; }
};
Grid configure(LoneQueryArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const LoneQueryArgs & args);

// On a long quantized cache, block (4 * split + quarter, group, KV head) takes a quarter of each of a split's tiles.
struct LongQuantsArgs : LoneQueryArgs {
    static constexpr int kHeads = 8, kThreads = 32 * kVectorWarps;
    static constexpr size_t kRoom = 99 << 10;

    constexpr size_t all_part_floats() const { return size_t(heads) * splitting.count * 4 * quarter_floats(); }
};
Grid configure(LongQuantsArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const LongQuantsArgs & args);

// Joins the splits where they form no cluster. A block takes 32 values of one head.
struct LoneJoinArgs : LoneQueryArgs {
    static constexpr int kSlicePieces = 9; // of 16 bytes: a part's 32 values, then its largest score and sum

    bool in_quarters = false; // the parts are those of LongQuantsArgs

    static constexpr int threads(bool in_quarters) { return in_quarters ? 512 : 256; }
};
Grid configure(LoneJoinArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const LoneJoinArgs & args);

} // namespace flashrt::attention
