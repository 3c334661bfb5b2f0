// FP8 copies of weights. A copy belongs to its weights' buffer, so contexts share it, and it goes when that does.
#pragma once

#include "core/device.h"
#include "match/tensors.h"
#include "plan/weights.h"

namespace flashrt::fp8 {

// Makes the copy if there is none, and waits for it. Null if the GPU has no room.
const uint8_t * copy_of(const Queue & queue, Tensor weight, const Fp8Product & product);

void drop_copies(const ggml_backend_buffer * buffer);

size_t copied_bytes();

} // namespace flashrt::fp8
