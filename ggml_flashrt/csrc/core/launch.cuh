// Kernel launches.
#pragma once

#include <algorithm>
#include <set>

#include "core/check.h"
#include "core/device.h"

namespace flashrt {

// Of an SM of the GPU that is being compiled for. The kernels' own bounds suit every larger one.
#if __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
constexpr int kSmSharedBytes = 100 << 10;
#else
constexpr int kSmSharedBytes = 228 << 10;
#endif

// For a kernel's launch bounds. To keep registers for blocks that find no shared memory would only make it spill.
constexpr int blocks_per_sm(int wanted, int usual_shared_bytes) {
    return std::clamp(kSmSharedBytes / (usual_shared_bytes + 1024), 2, wanted);
}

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

template <typename Args>
void launch_kernel(const Queue & queue, const Grid & grid, void (*kernel)(Args), const Args & args) {
    prepare_kernel(queue.device, reinterpret_cast<const void *>(kernel));
    cudaLaunchAttribute attributes[2] = {};
    const dim3 blocks(grid.blocks.x, grid.blocks.y, grid.blocks.z);
    cudaLaunchConfig_t config{blocks, dim3(grid.threads), grid.shared_bytes, queue.stream, attributes, 0};
    if (queue.pdl) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.clustered) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {blocks.x, 1, 1};
    }
    check(cudaLaunchKernelEx(&config, kernel, args), "launching a kernel");
}

// For a kernel whose shared memory is one struct, which `configure` has found room for.
template <typename Shared, size_t kRoom, typename Args>
void launch_with(const Queue & queue, Grid grid, void (*kernel)(Args), const Args & args) {
    static_assert(sizeof(Shared) <= kRoom, "configure counts on this");
    grid.shared_bytes = sizeof(Shared);
    launch_kernel(queue, grid, kernel, args);
}

} // namespace flashrt
