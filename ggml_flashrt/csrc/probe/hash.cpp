#include "core/fnv.h"
#include "probe/probe.h"

PROBE_API uint64_t frt_fnv1a(const void * data, size_t size) {
    return flashrt::fnv1a(data, size);
}
