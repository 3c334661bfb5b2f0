// Kernel launches.
#pragma once

#include <set>

#include "core/check.h"
#include "core/device.h"

namespace flashrt {

// Sets a kernel's attributes, once for each GPU and thread, since that takes as long as a launch.
inline void prepare_kernel(const Device & device, const void * kernel) {
    thread_local std::set<std::pair<int, const void *>> prepared;
    if (!prepared.emplace(device.ordinal, kernel).second) {
        return;
    }
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    // Neighbours in the chain share an SM only if they agree on how its L1 is split.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "choosing the shared memory split");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device.shared_bytes - attributes.sharedSizeBytes),
          "raising the shared memory limit");
}

// With `clustered`, each row of the grid is a cluster: its blocks run together, and share their memory.
template <typename Args>
void launch(const Queue & queue, void (*kernel)(Args), dim3 grid, int threads, size_t shared_bytes, const Args & args,
            bool clustered = false) {
    prepare_kernel(queue.device, reinterpret_cast<const void *>(kernel));
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, queue.stream, attributes, 0};
    if (queue.pdl) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (clustered) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {grid.x, 1, 1};
    }
    check(cudaLaunchKernelEx(&config, kernel, args), "launching a kernel");
}

} // namespace flashrt
