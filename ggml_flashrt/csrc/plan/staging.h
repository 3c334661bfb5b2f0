// How activations lie in memory for a matmul of two tokens and more.
#pragma once

#include "core/device.h"
#include "plan/weights.h"

namespace flashrt::batched {

using Bf16 = uint16_t;

// Batches beyond this take the wide matmul.
constexpr int kMostNarrowTokens = 128;

constexpr bool is_wide(int tokens) {
    return tokens > kMostNarrowTokens;
}

// A staged row holds BF16 activations in the order that its matmul decodes weights in. The narrow order permutes each
// chunk of four blocks, and leaves gaps in a last, short one. The wide order permutes each block.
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

} // namespace flashrt::batched
