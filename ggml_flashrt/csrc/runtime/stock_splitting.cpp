#include "runtime/stock_splitting.h"

#include <cstring>

#include "core/check.h"

namespace flashrt {

constexpr size_t kMostKnown = 4096;

static Splitting read_launch(const cudaKernelNodeParams & launch, const AttentionArgs & args) {
    const char * name;
    check(cudaFuncGetName(&name, launch.func), "asking for a kernel's name");
    if (launch.blockDim.x != 32 || launch.blockDim.y != 4) {
        return {};
    }
    if (std::strstr(name, "flash_attn_ext_vec")) {
        return {Splitting::vector, int(launch.gridDim.y)};
    }
    // The MMA kernel's template arguments start with two head sizes, then the queries and the heads in a tile.
    int queries, heads;
    const char * mma = std::strstr(name, "flash_attn_ext_f16");
    if (!mma || std::sscanf(mma, "flash_attn_ext_f16ILi%*dELi%*dELi%dELi%dE", &queries, &heads) != 2 || heads < 2) {
        return {};
    }
    // It holds a tile of K and one of V at once, and a little more.
    const auto has_tiles_of = [&](int cells) {
        return launch.sharedMemBytes / (cells * args.head_size * sizeof(uint16_t)) == 2;
    };
    const int blocks = launch.gridDim.x;
    if (args.queries == 1 && has_tiles_of(Splitting::kTileCells) && blocks % args.head_groups() == 0) {
        return {Splitting::mma_f16, blocks / args.head_groups()};
    }
    if (queries * heads == Splitting::kTileRows && has_tiles_of(AttentionArgs::kTileCells)) {
        return {Splitting::mma_rows, blocks, heads};
    }
    return {};
}

Splitting StockSplitting::of(Tensor node, const AttentionArgs & args) {
    if (known_.size() > kMostKnown) {
        known_.clear();
    }
    const auto [entry, is_new] = known_.try_emplace(
        {args.head_size, args.heads, args.kv_heads, args.cells, args.queries, args.sequences, args.rows != nullptr});
    if (is_new) {
        ggml_tensor twin = *node;
        const cudaGraph_t graph = host_.record_attention(host_.backend, &twin);
        cudaGraphNode_t nodes[4]; // a scan of the mask, the kernel, and one that joins its splits
        size_t count = std::size(nodes);
        check(cudaGraphGetNodes(graph, nodes, &count), "listing stock's launches");
        for (size_t i = 0; i < count && !entry->second.form; ++i) {
            cudaKernelNodeParams launch;
            check(cudaGraphKernelNodeGetParams(nodes[i], &launch), "reading stock's launch");
            entry->second = read_launch(launch, args);
        }
        check(cudaGraphDestroy(graph), "dropping stock's launches");
    }
    return entry->second;
}

} // namespace flashrt
