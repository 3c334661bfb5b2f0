// A matrix of weights, as it lies in ggml's memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ggml.h"

namespace flashrt {

// How weights are stored. Those that kernels can read have a file in kernels/formats/.
using Format = ggml_type;

// A product's width is a whole number of blocks, whatever its format's own block is.
constexpr int kBlockValues = 64;

// How the input of an FP8 product is rounded.
struct Fp8Rows {
    float inverse = 0; // of its scale; zero where the product is not in FP8
    unsigned long long * saturated = nullptr;
};

// A product that runs in FP8. This lies in the host's memory.
struct Fp8Product {
    float weight_inverse, alpha;
    Fp8Rows input;
    const uint8_t * copy = nullptr; // of the weights; if null, each launch makes one
};

// Rows back to back, experts back to back. A null `data` means absent.
struct Weights {
    const uint8_t * data = nullptr; // aligned to 16 bytes
    const float * scale = nullptr;  // one value for each expert; optional
    const float * bias = nullptr;   // one value for each row of each expert; optional
    int width = 0;
    int rows = 0;
    Format format = GGML_TYPE_COUNT;
    int row_bytes = 0;
    bool half_sums = false; // stock sums this product in F16
    const Fp8Product * fp8 = nullptr;

    constexpr Fp8Rows fp8_input() const { return fp8 ? fp8->input : Fp8Rows{}; }
    constexpr int blocks() const { return width / kBlockValues; }
    constexpr const uint8_t * row(int expert, int index) const {
        return data + size_t(uint32_t(expert * rows + index)) * uint32_t(row_bytes);
    }
};

} // namespace flashrt
