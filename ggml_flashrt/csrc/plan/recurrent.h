// The mixer of a recurrent layer: a gated delta net, or Mamba-2.
//
// A convolution over the last four tokens gives keys, queries and values. A column of the state has one value's memory
// of the keys. Each token decays it, adds to it, and reads it with the query. A norm and a gate end the mixer.
#pragma once

#include "plan/rows.h"
#include "plan/weights.h"

namespace flashrt {

// A row of the host's cache for each sequence. Strides are in values.
struct StateRows {
    const float * cache = nullptr; // a sequence starts from the row that `sources` names
    float * out = nullptr;         // the first sequence's row; the others follow it
    int width = 0;
    size_t snapshot_stride = 0; // snapshot n is the state n tokens before the last
    float * zeroed = nullptr;   // a row that is cleared first; optional
};

// A part of each token's row of a product.
struct Slab {
    const float * data = nullptr;
    int stride = 0;
};

struct RecurrentPlan {
    enum Kind { delta_net, mamba };
    enum Input { mixed, gate, rate, strength, kInputs };

    static constexpr int kKeySize = 128, kTaps = 4;

    Kind kind;
    int tokens, sequences, snapshots;
    int heads, head_size, groups; // a group of heads shares its keys and queries

    // A delta net makes its inputs from a norm of `x`. Mamba's are given, and have no strength.
    const float * x;
    Norm norm;
    Weights matrices[kInputs];
    Slab inputs[kInputs];

    const int32_t * sources;
    StateRows history, state; // [channel][kTaps - 1] and [column][kKeySize]
    const float * gathered;   // each sequence's history, where an earlier node has copied it; optional
    const float *taps, *tap_bias;
    int first_query, first_key, first_value; // among the channels
    float unit_eps, unit_scale;              // of the delta net's norm of keys and queries
    const float *rate_bias, *decay, *skip;   // for each head; only Mamba has a skip
    Norm out_norm;
    int norm_width, norm_weights; // the weights repeat after that many values
    float * out;
    bool overwrites_sources, overwrites_gate;
    bool constant;

    // In a batch, the small products of floats keep more bits than a staged input has.
    constexpr bool is_precise(int input) const {
        const Weights & matrix = matrices[input];
        return input >= rate && !matrix.scale && !matrix.bias &&
               (matrix.format == GGML_TYPE_F32 || matrix.format == GGML_TYPE_BF16);
    }

    constexpr int steps() const { return tokens / sequences; }
    constexpr int columns() const { return heads * head_size; }
    constexpr int channels() const { return columns() + 2 * groups * kKeySize; }
    constexpr int group_of(int head) const { return kind == mamba ? head / (heads / groups) : head % groups; }
};

} // namespace flashrt
