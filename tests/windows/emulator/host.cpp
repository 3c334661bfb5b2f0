// Stands in front of ggml's CPU backend, and offers each node to the overlay first, as the patched CUDA backend does.
#include <cxxabi.h>
#include <dlfcn.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "emulator/runtime.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"
#include "runtime/flashrt.h"
#include "runtime/stock_splitting.h"

#define ORIGINAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

static ggml_status compute_node(ggml_tensor * node, ggml_cplan * plan) {
    static const auto compute = ORIGINAL(ggml_graph_compute);
    ggml_cgraph alone{};
    alone.n_nodes = alone.size = 1;
    alone.nodes = &node;
    return compute(&alone, plan);
}

// The reference asks prefill attention to be as precise as stock's. On a GPU that rounds its weights and its sums to
// F16, which is as bad as cutting the result off there.
static void attend(void * plan, ggml_tensor * node, bool) {
    compute_node(node, static_cast<ggml_cplan *>(plan));
    uint32_t * const out = flashrt::data_of<uint32_t>(node);
    std::transform(out, out + ggml_nelements(node), out, [](uint32_t bits) { return bits >> 13 << 13; });
}

extern "C" ggml_status ggml_graph_compute(ggml_cgraph * graph, ggml_cplan * plan) {
    static std::mutex one_gpu;
    const std::lock_guard lock(one_gpu);
    const flashrt_host host{
        plan,
        [](void *) -> CUstream_st * { return nullptr; },
        [](void *, const ggml_tensor *) { return false; },
        attend,
        nullptr,
        std::free,
        [](void * plan, ggml_tensor * node) { compute_node(node, static_cast<ggml_cplan *>(plan)); }};
    flashrt_context * const context = flashrt_create(0, host);
    ggml_status status = GGML_STATUS_SUCCESS;
    for (int index = 0; index < graph->n_nodes && !status;) {
        ggml_tensor * const node = graph->nodes[index];
        const bool computes = !flashrt::is_idle(node) && (node->flags & GGML_TENSOR_FLAG_COMPUTE);
        const int taken = computes ? flashrt_run(context, graph, index) : 0;
        status = computes && !taken ? compute_node(node, plan) : status;
        index += std::max(taken, 1);
    }
    flashrt_destroy(context);
    return status;
}

extern "C" void ggml_backend_buffer_free(ggml_backend_buffer_t buffer) {
    flashrt_buffer_freed(buffer);
    ORIGINAL(ggml_backend_buffer_free)(buffer);
}

// The CPU backend would repack some weights.
std::vector<ggml_backend_buffer_type_t> & ggml_backend_cpu_get_extra_buffer_types() {
    static std::vector<ggml_backend_buffer_type_t> none;
    return none;
}

void emulator::log_launch(const std::type_info & arguments) {
    char * const name = abi::__cxa_demangle(arguments.name(), nullptr, nullptr, nullptr);
    std::fprintf(stderr, "frt-launch %s\n", name);
    std::free(name);
}

// There is no launch of stock's to read, so this picks among the forms that stock has for such a cache.
flashrt::Splitting flashrt::StockSplitting::of(Tensor, const AttentionPlan & plan) {
    const int ratio = plan.heads / plan.kv_heads, splits = std::clamp(plan.cells / 256, 1, 3);
    if (plan.queries > 1) {
        return ratio > 1 ? Splitting{Splitting::mma_rows, 5, ratio > 4 ? 8 : ratio > 2 ? 4 : 2} : Splitting{};
    }
    if (plan.k.type != plan.v.type || plan.head_size > 256 || (plan.reads_f16() && ratio > 4)) {
        return {Splitting::mma_f16, splits};
    }
    return {plan.reads_f16()                ? Splitting::vector
            : plan.k.type == GGML_TYPE_BF16 ? Splitting::vector_bf16
                                            : Splitting::vector_quants,
            splits};
}
