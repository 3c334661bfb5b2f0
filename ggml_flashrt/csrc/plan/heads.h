// What follows the Q, K and V projections.
#pragma once

#include <cstdint>

#include "plan/cache.h"
#include "plan/rows.h"

namespace flashrt {

constexpr int kMaxHeadSize = 512;

struct Rope {
    const int32_t * positions = nullptr; // null means no RoPE
    const float * freq_factors = nullptr;
    int dims = 0;
    bool neox = false;
    float theta_scale = 0, freq_scale = 0, ext_factor = 0, attn_factor = 0;
    float ramp[2] = {};

    // With sections, a token has four positions, `tokens` apart, and each pair turns by one of them.
    int tokens = 0;
    uint16_t sections[4] = {};
    bool interleaved = false;

    constexpr int axis_of(int pair) const {
        const int place = pair % (sections[0] + sections[1] + sections[2] + sections[3]), turn = place % 3;
        if (interleaved) {
            return place < 3 * (turn == 0 ? sections[0] : turn == 1 ? sections[1] : sections[2]) ? turn : 3;
        }
        return (place >= sections[0]) + (place >= sections[0] + sections[1]) +
               (place >= sections[0] + sections[1] + sections[2]);
    }
};

// Head by head: norm, RoPE, a rotation, then a store as F32 or into a cache.
struct HeadOps {
    int head_size = 0;
    int gap = 0; // values between the heads of the input, such as their gates
    Norm norm;
    bool bare_norm = false; // a norm with no weight
    Rope rope;
    int rotation = 0; // the size of Hadamard's transform, which the host applies for a quantized cache
    float rotation_factor = 0;
    bool fused = false; // stock runs norm and RoPE as one kernel, which rounds differently
    void * out = nullptr;
    const int64_t * cache_rows = nullptr; // each token's row in the cache; null for F32 output
    size_t cache_row_bytes = 0;
    CacheType cache_type = GGML_TYPE_F16;

    // The leanest kernels do no more than this.
    constexpr bool is_plain(int widest = 128) const {
        return head_size <= widest && !gap && !bare_norm && !rope.tokens && !rotation && cache_type == GGML_TYPE_F16;
    }
};

struct HeadsPlan {
    const float * in[3] = {}; // [tokens][heads][head_size + gap]
    int heads[3] = {};
    HeadOps ops[3];
    int tokens = 1;
    bool constant = false; // no earlier kernel writes the norm weights

    constexpr bool is_plain(int widest = 128) const {
        return ops[0].is_plain(widest) && ops[1].is_plain(widest) && ops[2].is_plain(widest);
    }
};

} // namespace flashrt
