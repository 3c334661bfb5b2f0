// The operands that matchers describe and kernels take: raw pointers and sizes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flashrt {

constexpr int kBlockValues = 64; // weights in an NVFP4 block
constexpr int kBlockBytes = 36;  // four UE4M3 scales, then 64 nibbles
constexpr int kMaxSlots = 15;    // experts a token may use: the most that stock's weighted sum fuses
constexpr int kMaxExperts = 512;
constexpr int kMaxNormWidth = 8192;

// How the input of an FP8 product is rounded.
struct Fp8Rows {
    float inverse = 0; // of its scale; zero where the product is not in FP8
    unsigned long long * saturated = nullptr;
};

// A product that runs in FP8. This lies in the host's memory.
struct Fp8Product {
    enum Source { nvfp4, f16, bf16 };

    Source source;
    float weight_inverse, alpha;
    Fp8Rows input;
    const uint8_t * copy = nullptr; // of the weights; if null, each launch makes one
};

// NVFP4 weights in ggml's layout: rows back to back, experts back to back. A null `data` means absent.
struct Matrix {
    const uint8_t * data = nullptr; // aligned to 16 bytes, as is each expert
    const float * scale = nullptr;  // one value for each expert; optional
    const float * bias = nullptr;   // one value for each row of each expert; optional
    int width = 0;
    int rows = 0;
    const Fp8Product * fp8 = nullptr; // if set, the weights are of its source's type

    constexpr Fp8Rows fp8_input() const { return fp8 ? fp8->input : Fp8Rows{}; }
    constexpr int blocks() const { return width / kBlockValues; }
    constexpr int row_bytes() const { return blocks() * kBlockBytes; }
    constexpr size_t expert_bytes() const { return size_t(rows) * row_bytes(); }
    constexpr const uint8_t * row(int expert, int index) const {
        return data + size_t(uint32_t(expert * rows + index)) * uint32_t(row_bytes());
    }
};

// RMS norm and its weight. A null `weight` means no norm.
struct Norm {
    const float * weight = nullptr;
    float eps = 0;
};

// ggml's SCALE: x * factor + offset.
struct Affine {
    float factor = 1;
    float offset = 0;
};

// The end of a branch: out = affine(value) + residual.
struct Merge {
    float * out = nullptr;
    const float * residual = nullptr; // optional; may be `out` itself
    bool scaled = false;
    Affine affine;
};

// How router logits become experts and their weights.
struct Gating {
    int experts = 0;
    int slots = 0;
    bool sigmoid = false;         // otherwise softmax
    const float * bias = nullptr; // added for the choice alone; optional
    bool normalize = false;
    float least_sum = 0;
    float factor = 1;
};

// The router's matrix, `Gating::experts` rows of F32 or BF16.
struct RouterMatrix {
    const void * data = nullptr;
    bool bf16 = false;
};

// The host's rescale of a row before the routed down projection:
// exp(to_exponent(clamp(ceil(to_log2(log(to_ratio(amax))))))).
struct Rescale {
    bool on = false;
    Affine to_ratio, to_log2, to_exponent;
    float least = 0, most = 0;
};

struct Rope {
    const int32_t * positions = nullptr; // null means no RoPE
    const float * freq_factors = nullptr;
    int dims = 0;
    bool neox = false;
    float theta_scale = 0, freq_scale = 0, ext_factor = 0, attn_factor = 0;
    float ramp[2] = {};
};

// What follows a Q, K or V projection, head by head: norm, RoPE, then a store as F32 or into an F16 cache.
struct HeadOps {
    int head_size = 0;
    Norm norm;
    Rope rope;
    bool fused = false; // stock runs norm and RoPE as one kernel, which rounds differently
    void * out = nullptr;
    const int64_t * cache_rows = nullptr; // each token's row in the cache; null for F32 output
    size_t cache_row_bytes = 0;
};

} // namespace flashrt
