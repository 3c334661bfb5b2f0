// How a token gets its experts.
#pragma once

#include "plan/weights.h"

namespace flashrt {

constexpr int kMaxSlots = 15; // experts a token may use: the most that stock's weighted sum fuses
constexpr int kMaxExperts = 512;

// How router logits become experts and their weights.
struct Gating {
    enum Score { softmax, sigmoid, softmax_of_chosen };

    int experts = 0;
    int slots = 0;
    Score score = softmax;
    const float * bias = nullptr; // added for the choice alone; optional
    bool normalize = false;
    float least_sum = 0;
    float factor = 1;
    bool sorts = false; // equal logits come in the order of stock's sort, and not by index; at most 32 of them
};

// The logits of a normed row.
struct Router {
    Weights weights; // F32 or BF16, a row for each expert; absent if the route is given
    // If set, the router's input has this weight in place of the norm's, after a factor of `gain`.
    const float * norm_weight = nullptr;
    float gain = 1;
    const uint8_t * shared_gate = nullptr; // one more such row, whose sigmoid weighs the shared expert; optional
};

// The experts of each token, in the graph's own memory.
struct GivenIds {
    const int32_t * ids = nullptr;
    int stride = 0; // between tokens
    int slots = 1;
    int experts = 1;
};

} // namespace flashrt
