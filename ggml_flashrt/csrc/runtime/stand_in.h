// GGML_FLASHRT_AS. The kernels' forms for GPUs before Hopper are in a twin of this library, which takes over its calls.
#pragma once

#include "core/device.h"

namespace flashrt {

// Ends the process if this GPU cannot act as the one that is asked for.
Device device_to_act_as(const Device & device);

void * find_in_twin(const void * own);

// The twin's function of the same name, or null if this library serves.
template <auto kOwn>
auto twin() {
    static const auto found = reinterpret_cast<decltype(kOwn)>(find_in_twin(reinterpret_cast<const void *>(kOwn)));
    return found;
}

} // namespace flashrt
