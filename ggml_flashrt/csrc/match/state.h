// The nodes with which the host reads and keeps a recurrent layer's state. Each `take_` may leave the walk anywhere.
#pragma once

#include <array>

#include "match/parts.h"

namespace flashrt {

// Whether `t` shows F32 values of `base` from `offset` on, in this shape. Strides are in values.
using Extents = std::array<int64_t, GGML_MAX_DIMS>;
bool shows(Tensor t, Tensor base, int64_t offset, Extents shape, Extents strides);

// How many values into the tensor that it shows `view` starts.
int64_t offset_of(Tensor view);

// Takes the FILL that clears a row of a cache, if there is one, and returns it.
Tensor take_clearing(Walk & walk, std::vector<Tensor> & written);

// Takes the GET_ROWS of each sequence's row of a cache, after an optional clearing.
Tensor take_gather(Walk & walk, StateRows & rows, Tensor & sources, std::vector<Tensor> & written);

// Sets where `rows` are read. False unless `table` is a cache with rows of `width`, of which `clearing` clears one.
bool read_from(StateRows & rows, Tensor table, int64_t width, Tensor clearing);

// Takes the CONCAT of the history and the new tokens, and the nodes that keep its ends. Sets the counts of `plan`.
Tensor take_history(Walk & walk, RecurrentPlan & plan, std::vector<Tensor> & written);

// Takes the CPY of the states that follow the outputs in `scan`.
bool take_state_store(Walk & walk, Tensor scan, RecurrentPlan & plan, std::vector<Tensor> & written);

} // namespace flashrt
