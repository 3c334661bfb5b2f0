// The kernels for two tokens and more: BF16 activations on tensor cores, F32 sums.
//
// The order of a sum depends on the matrix alone, so a token's result does not depend on its batch.
#pragma once

#include <algorithm>

#include "core/device.h"
#include "plan/operands.h"

namespace flashrt::batched {

using Bf16 = uint16_t;

// Batches beyond this take the wide matmul, which needs Hopper.
constexpr int kMostNarrowTokens = 128;
constexpr int kWideGroup = 128;

constexpr bool is_wide(int tokens) {
    return tokens > kMostNarrowTokens;
}

// A staged row holds BF16 activations in the order that its matmul decodes weights in. The narrow order permutes each
// chunk of four weight blocks, and leaves gaps in a last, short one. The wide order permutes each block.
constexpr int kChunkBlocks = 4;
constexpr int kChunkValues = kChunkBlocks * kBlockValues;

constexpr int staged_width(int width) {
    return round_up(width, kChunkValues);
}

constexpr int staged_position(int k, bool wide = false) {
    const int block = k / 64 % 4, word = k / 16 % 4 * 2 + k / 4 % 2, pair = k % 2 * 2 + k / 8 % 2;
    const int place = wide ? block * 64 + word / 4 * 32 + pair * 8 + word % 4 * 2 : word * 32 + block * 8 + pair * 2;
    return k / kChunkValues * kChunkValues + place + k / 2 % 2;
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

    // With few pairs, each has a head of its own, which counts if its place begins a group. That saves an atomic.
    constexpr bool head_for_each() const { return pairs <= experts && size < kWideGroup; }

    constexpr int most() const {
        const int partial = experts < pairs ? experts : pairs;
        return pairs ? partial + (pairs - partial) / size : 0;
    }
};

// The group size that suits the narrow matmul.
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

// Norms rows if asked to, and stages them. With `routing.groups.pairs`, it also routes and groups the tokens,
// which is all that it does for a width of zero.
struct StageArgs {
    const float * x;
    int width, rows;
    Norm norm;
    float * normed; // optional; may be `x`
    Bf16 * staged;
    Routing routing;
    bool constant;
    bool wide;
    Fp8Rows fp8;
};
void stage(const Queue & queue, const StageArgs & args);

// One matrix times staged rows, or with `up`, SwiGLU of two. The output has a row for each token, or each pair.
struct Product {
    Matrix matrix, up;
    const Bf16 * in = nullptr;
    int pairs_per_row = 0;              // 0 for a dense matrix; else how many pairs share an input row
    Merge merge;                        // `out` is optional
    Bf16 * staged = nullptr;            // optional
    const float * in_scales = nullptr;  // only for the exact matmul
    const uint8_t * fp8_copies[2] = {}; // of the matrix and of up, only for the FP8 matmul
    Fp8Rows staged_fp8;
};

struct MatmulArgs {
    Product products[3];
    int tokens = 0;
    Groups groups;
    bool constant = false;
    // The kernel before is a matmul over the same groups. It has waited for all that came earlier, groups and weights
    // included, before it lets this one start.
    bool follows_matmul = false;
};
void matmul(const Queue & queue, const MatmulArgs & args);

// Whether the smallest general tile of `matmul` fits. Rows that do not start on 16 bytes are held whole.
constexpr bool fits_matmul(const Device & device, const Matrix & matrix) {
    return size_t(32) * (matrix.row_bytes() % 16 ? std::max(matrix.row_bytes(), 2304) : 2304) + 1024 <=
           device.shared_bytes;
}

// The same for wide batches. Rows come in fours, outputs are aligned to 16 bytes, and only a GLU is staged.
void wide_matmul(const Queue & queue, const MatmulArgs & args);

// merge(the shared part, plus the sum over slots of part * factor * weight), rounded as in stock's weighted sum.
struct CombineArgs {
    const float * parts;
    const float * weights;
    const float * shared; // optional
    int width, tokens, slots;
    Merge merge;
    const float * factors = nullptr; // optional
};
void combine(const Queue & queue, const CombineArgs & args);

} // namespace flashrt::batched
