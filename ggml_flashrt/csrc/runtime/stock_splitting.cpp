#include "runtime/stock_splitting.h"

#include <utility>

#include "core/check.h"

namespace flashrt {

constexpr size_t kMostKnown = 4096;

Splitting StockSplitting::of(Tensor node, const AttentionPlan & args) {
    if (known_.size() > kMostKnown) {
        known_.clear();
    }
    const auto [entry, is_new] = known_.try_emplace(splitting_key(args));
    if (is_new) {
        ggml_tensor twin = *node;
        const cudaGraph_t graph = host_.record_attention(host_.backend, &twin);
        cudaGraphNode_t nodes[8]; // conversions of the cache, a scan of the mask, the kernel, and a join of its splits
        size_t count = std::size(nodes);
        check(cudaGraphGetNodes(graph, nodes, &count), "listing stock's launches");
        for (size_t i = 0; i < count && !entry->second.form; ++i) {
            cudaKernelNodeParams launch;
            check(cudaGraphKernelNodeGetParams(nodes[i], &launch), "reading stock's launch");
            const char * name;
            check(cudaFuncGetName(&name, launch.func), "asking for a kernel's name");
            const auto splitting =
                read_splitting({name, int(launch.gridDim.x), int(launch.gridDim.y), int(launch.blockDim.x),
                                int(launch.blockDim.y), launch.sharedMemBytes},
                               args);
            if (!splitting && !std::exchange(said_unreadable_, true)) {
                std::fprintf(stderr,
                             "flashrt: exact attention is left to stock, since its kernel's name cannot be read: %s\n",
                             name);
            }
            entry->second = splitting.value_or(Splitting{});
        }
        check(cudaGraphDestroy(graph), "dropping stock's launches");
    }
    return entry->second;
}

} // namespace flashrt
