// Steps over a row of activations.
#pragma once

#include <cmath>

namespace flashrt {

constexpr int kMaxNormWidth = 8192;

// RMS norm and its weight. A null `weight` means no norm.
struct Norm {
    const float * weight = nullptr;
    float eps = 0;
};

// What LayerNorm and adaRMS have beyond that. Only batches take them.
struct NormShift {
    bool centers = false;         // the row's mean is taken away first
    const float * bias = nullptr; // added last; optional
};

// ggml's SCALE: x * factor + offset.
struct Affine {
    float factor = 1;
    float offset = 0;
};

// What Hadamard's transform of `size` values starts by multiplying them with.
inline float rotation_factor(int size) {
    return 1 / std::sqrt(float(size));
}

// The end of a branch: out = affine(value) + residual.
struct Merge {
    float * out = nullptr;
    const float * residual = nullptr; // optional; may be `out` itself
    bool scaled = false;
    Affine affine;
};

// The host's rescale of a row before the routed down projection:
// exp(to_exponent(clamp(ceil(to_log2(log(to_ratio(amax))))))).
struct Rescale {
    bool on = false;
    Affine to_ratio, to_log2, to_exponent;
    float least = 0, most = 0;
};

} // namespace flashrt
