#include <cstddef>
#include <cstdint>

#include "probe/probe.h"

// 64-bit FNV-1a.
PROBE_API uint64_t frt_fnv1a(const void * data, size_t size) {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < size; ++i) {
        hash = (hash ^ static_cast<const uint8_t *>(data)[i]) * 0x100000001b3;
    }
    return hash;
}
