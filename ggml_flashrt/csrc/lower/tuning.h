// What was measured on each GPU.
#pragma once

#include <optional>

#include "core/device.h"

namespace flashrt {

Device describe_device(int compute_capability, int sm_count, size_t shared_bytes, bool wgmma);

// The GPU that `device` acts as for this value of GGML_FLASHRT_AS. Empty if there is none that it has the means for.
std::optional<Device> standing_in(const Device & device, int compute_capability);

} // namespace flashrt
