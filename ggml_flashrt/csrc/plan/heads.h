// What follows the Q, K and V projections.
#pragma once

#include <cstdint>

#include "plan/cache.h"
#include "plan/rows.h"

namespace flashrt {

constexpr int kMaxHeadSize = 256;

struct Rope {
    const int32_t * positions = nullptr; // null means no RoPE
    const float * freq_factors = nullptr;
    int dims = 0;
    bool neox = false;
    float theta_scale = 0, freq_scale = 0, ext_factor = 0, attn_factor = 0;
    float ramp[2] = {};
};

// Head by head: norm, RoPE, then a store as F32 or into a cache.
struct HeadOps {
    int head_size = 0;
    Norm norm;
    Rope rope;
    bool fused = false; // stock runs norm and RoPE as one kernel, which rounds differently
    void * out = nullptr;
    const int64_t * cache_rows = nullptr; // each token's row in the cache; null for F32 output
    size_t cache_row_bytes = 0;
    CacheType cache_type = GGML_TYPE_F16;
};

struct HeadsPlan {
    const float * in[3] = {}; // [tokens][heads][head_size]
    int heads[3] = {};
    HeadOps ops[3];
    int tokens = 1;
    bool constant = false; // no earlier kernel writes the norm weights
};

} // namespace flashrt
