// The environment variables that steer the overlay. Each backend context reads them once.
#pragma once

#include <cstdlib>
#include <cstring>
#include <string>

#include "core/device.h"

namespace flashrt {

// A switch is on when it is set to anything but "" or "0".
inline bool switch_on(const std::string & name) {
    const char * value = std::getenv(name.c_str());
    return value && *value && std::strcmp(value, "0") != 0;
}

inline std::string switch_text(const char * name) {
    return switch_on(name) ? std::getenv(name) : "";
}

inline int switch_number(const char * name, int unset) {
    const char * value = std::getenv(name);
    return value && *value ? std::atoi(value) : unset;
}

struct Switches {
    bool disable = switch_on("GGML_CUDA_FLASHRT_DISABLE");
    bool no_batched = switch_on("GGML_FLASHRT_NO_BATCHED");
    bool invariant = switch_on("GGML_FLASHRT_INVARIANT") && !no_batched;
    int stand_in = switch_number("GGML_FLASHRT_AS", 0);
    std::string off = switch_text("GGML_FLASHRT_OFF");
    bool over_fp4 = switch_on("GGML_FLASHRT_OVER_FP4");
    bool mma_prefill = switch_on("GGML_FLASHRT_MMA_PREFILL");
    bool no_cache = switch_on("GGML_CUDA_FLASHRT_NO_CACHE");
    std::string fp8_file = switch_text("FRT_FP8");
    int least_fp8_tokens = switch_number("FRT_FP8_MIN_TOKENS", 129);
    bool debug = switch_on("GGML_FLASHRT_DEBUG");
    bool stats = switch_on("FRT_STATS");
    int most_attention_sequences = switch_number("FRT_B_ATTN_MAX_SEQ", 128);
    int most_bf16_tokens = switch_number("FRT_BF16_MAX_TOKENS", 0); // 0 leaves it to the GPU's tuning
    bool pdl = switch_number("GGML_CUDA_PDL", 1) != 0;
};

} // namespace flashrt
