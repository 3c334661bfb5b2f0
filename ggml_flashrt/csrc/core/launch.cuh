// Kernel launches.
#pragma once

#include "core/check.h"
#include "core/device.h"

namespace flashrt {

template <typename Args>
void launch(const Queue & queue, void (*kernel)(Args), dim3 grid, int threads, size_t shared_bytes, const Args & args) {
    // Neighbours in the chain share an SM only if they agree on how its L1 is split.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "choosing the shared memory split");
    if (shared_bytes > 48 * 1024) {
        // Always the same limit, so that two threads cannot lower it for each other.
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, queue.device.shared_bytes),
              "raising the shared memory limit");
    }
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, queue.stream, &overlap, queue.pdl ? 1u : 0u};
    check(cudaLaunchKernelEx(&config, kernel, args), "launching a kernel");
}

} // namespace flashrt
