// A Pi0.5 GGUF on a device, with all that no observation changes computed once.
#pragma once

#include "program.h"

namespace pi05 {

struct Linear {
    Tensor weight;
    Tensor scale; // only for NVFP4
    Tensor bias;  // may be null
};

// A normed row is multiplied by `scale` and moved by `shift`. The branch that follows is multiplied by `gate`.
struct Affine {
    Tensor scale, shift, gate; // the last two may be null
};

// One for each flow step in the expert, and one in all elsewhere.
using Norm = std::vector<Affine>;

struct Layer {
    Norm attention_norm, ffn_norm;
    Linear q, k, v, out;
    Linear gate, up, down; // vision has no gate
};

struct Tower {
    int width, heads, head_size;
    std::vector<Layer> layers;
    Norm final_norm; // the prefix has none
};

struct Model {
    int side, patch, vocabulary, chunk, steps, action_width;
    Tower vision, prefix, expert;
    Linear patches, projector, action_in, action_out;
    Tensor patch_positions, embeddings;
    std::vector<Tower> folded_experts; // one for each step, once `fold` has run
    Store weights, constants, folded_biases;

    Model(const char * path, const Backends & backends);

    // W (x + shift) = W x + W shift, and a step's shifts are constants.
    void fold(const Backends & backends);

    int tokens_per_view() const { return (side / patch) * (side / patch); }
    // An F32 model serves as a reference, so its graph avoids the operations that round to 16 bits.
    bool full_precision() const { return embeddings->type == GGML_TYPE_F32; }
};

Tensor apply(ggml_context * context, const Linear & linear, Tensor x);

} // namespace pi05
