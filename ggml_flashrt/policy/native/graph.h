// One inference as one graph: vision, the prefix, and every flow step.
#pragma once

#include "model.h"
#include "policy.h"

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

// The largest magnitude in each row of the input that some weights share.
struct Gauge {
    Tensor maxima;
    std::vector<Tensor> weights;
};

struct Outputs {
    Tensor actions;
    std::vector<Gauge> gauges; // only if the form measures
};

Outputs build_graph(Program & program, const Model & model, const frt_policy_form & form, const Inputs & inputs,
                    const std::vector<Cache> & caches);

size_t most_nodes(const Model & model);

} // namespace pi05
