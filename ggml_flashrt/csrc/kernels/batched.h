// The kernels for two tokens and more: BF16 activations on tensor cores, F32 sums.
//
// The order of a sum depends on the matrix alone, so a token's result does not depend on its batch.
#pragma once

#include "core/device.h"
#include "kernels/operands.h"

namespace flashrt::batched {

using Bf16 = uint16_t;

// A staged row holds BF16 activations in the order that a lane of the matmul needs them. Each chunk of four weight
// blocks is permuted on its own; the rest of a last, short chunk is never read.
constexpr int kChunkBlocks = 4;
constexpr int kChunkValues = kChunkBlocks * kBlockValues;

constexpr int staged_width(int width) {
    return round_up(width, kChunkValues);
}

constexpr int staged_position(int k) {
    const int block = k / 64 % 4, word = k / 16 % 4 * 2 + k / 4 % 2, pair = k % 2 * 2 + k / 8 % 2;
    return k / kChunkValues * kChunkValues + word * 32 + block * 8 + pair * 2 + k / 2 % 2;
}

// Pair `token * slots + slot` belongs to one expert. An expert's pairs are cut into groups, each a matmul tile wide.
// Places are handed out by integer atomics. They vary from run to run, but no result depends on them.
struct Groups {
    struct Head {
        int32_t expert, first;
    };

    int experts = 0, slots = 0, pairs = 0;
    int size = 0;               // pairs in a full group
    int32_t * counts = nullptr; // of each expert's pairs, then of the groups
    Head * heads = nullptr;
    int32_t * members = nullptr; // [experts][pairs]

    constexpr int most() const {
        const int partial = experts < pairs ? experts : pairs;
        return partial + (pairs - partial) / size;
    }
};

// The group size that suits this many pairs.
int group_size(int pairs, int experts);

// Sets the counts to zero, where no router kernel does.
void clear_groups(const Queue & queue, const Groups & groups);

// Router logits of the normed rows, to about 16 bits. It also clears the groups.
struct LogitsArgs {
    const float * x;
    int width, tokens;
    Norm norm;
    RouterMatrix matrix;
    Groups groups;
    float * logits;
    bool constant;
};
void router_logits(const Queue & queue, const LogitsArgs & args);

// Each token's experts: chosen from `logits`, or else copied from the given arrays.
struct Routing {
    Groups groups;
    Gating gating;
    const float * logits = nullptr;
    const int32_t * given_ids = nullptr;
    int given_stride = 0;
    const float * given_weights = nullptr; // optional
    int32_t * ids = nullptr;
    float * weights = nullptr;
};

// Norms rows if asked to, and stages them. With `routing.groups.pairs`, it also routes and groups the tokens.
struct StageArgs {
    const float * x;
    int width, rows;
    Norm norm;
    float * normed; // optional; may be `x`
    Bf16 * staged;
    Routing routing;
    bool constant;
};
void stage(const Queue & queue, const StageArgs & args);

// One matrix times staged rows, or with `up`, SwiGLU of two. The output has a row for each token, or each pair.
struct Product {
    Matrix matrix, up;
    const Bf16 * in = nullptr;
    int pairs_per_row = 0;   // 0 for a dense matrix; else how many pairs share an input row
    Merge merge;             // `out` is optional
    Bf16 * staged = nullptr; // optional
};

struct MatmulArgs {
    Product products[3];
    int tokens = 0;
    Groups groups;
    bool constant = false;
};
void matmul(const Queue & queue, const MatmulArgs & args);

// merge(sum over slots of weight * part, plus the shared part).
struct CombineArgs {
    const float * parts;
    const float * weights;
    const float * shared; // optional
    int width, tokens, slots;
    Merge merge;
};
void combine(const Queue & queue, const CombineArgs & args);

} // namespace flashrt::batched
