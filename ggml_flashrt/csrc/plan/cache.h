// The KV cache.
#pragma once

#include <cstddef>

#include "ggml.h"

namespace flashrt {

// How a cache stores its values. Those that kernels can read and write are in kernels/attention/cache.h.
using CacheType = ggml_type;

// Keys or values, as [sequence][cell][KV head][head_size] in any order of strides, which are in bytes.
struct KvCache {
    const char * data;
    size_t cell_stride, head_stride, sequence_stride;
    CacheType type = GGML_TYPE_F16;
};

// What a head of this size is aligned to in every cache type. A quantized one has 17 or 9 such units.
constexpr int head_unit_bytes(int head_size) {
    return head_size < 256 ? head_size / 16 : 16;
}

} // namespace flashrt
