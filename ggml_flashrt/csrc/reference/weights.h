// Stored values, and the weights that a reordered window multiplies by.
#pragma once

#include <vector>

#include "ggml.h"

namespace flashrt::reference {

// Values of any ggml type, through ggml's own decoder.
std::vector<float> decode(ggml_type type, const void * data, size_t count);

// F32 weights stay, and other floats go to the nearest BF16. With integer codes, a weight is that of the middle code
// plus a whole number of steps. Those two go to the nearest BF16 first, and then the weight does.
std::vector<float> rounded_weights(ggml_type type, const std::vector<uint8_t> & bytes, size_t count);

} // namespace flashrt::reference
