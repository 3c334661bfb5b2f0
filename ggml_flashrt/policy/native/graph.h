// One inference as one graph: vision, the prefix, and every flow step.
#pragma once

#include "model.h"

namespace pi05 {

// The tokens of one pass through a Gemma tower.
struct Pass {
    Tensor positions;
    Tensor cells;   // where their keys and values go
    Tensor visible; // 0 for each cell that they see, and minus infinity for the others
};

// A layer's cells hold the views, the text with its padding, the chunk, and then nothing up to a round number.
struct Cache {
    Tensor keys, values;
};

struct Inputs {
    Tensor patches, tokens, noise;
    Pass prefix, chunk;
};

// Returns the actions.
Tensor build_graph(Program & program, const Model & model, const Inputs & inputs, const std::vector<Cache> & caches);

size_t most_nodes(const Model & model);

} // namespace pi05
