// What was measured on each GPU.
#pragma once

#include "core/device.h"

namespace flashrt {

Device describe_device(int compute_capability, int sm_count, size_t shared_bytes, bool wgmma);

} // namespace flashrt
