// The name by which calibration knows a weight.
#pragma once

#include <string_view>

#include "ggml.h"

// The GGUF name. The scheduler's copy of a weight on another backend is named CUDA0#NAME#0.
inline std::string_view weight_name(const ggml_tensor * weight) {
    const std::string_view name = weight->name;
    const size_t first = name.find('#'), last = name.rfind('#');
    return first == last ? name : name.substr(first + 1, last - first - 1);
}
