#pragma once

#include <cstddef>
#include <cstdint>

namespace flashrt {

// 64-bit FNV-1a.
inline uint64_t fnv1a(const void * data, size_t size) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; ++i) {
        hash = (hash ^ static_cast<const uint8_t *>(data)[i]) * 0x100000001b3;
    }
    return hash;
}

} // namespace flashrt
