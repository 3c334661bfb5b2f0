#include "runtime/audit_device.h"

#include <memory>

#include "core/check.h"
#include "core/scratch.h"
#include "reference/attention.h"

namespace flashrt {

// Null if the GPU is full. Not scratch, since a gathered cache may be larger than the limit on that.
template <typename T>
static std::shared_ptr<T> allocate(const flashrt_host & host, size_t count) {
    return {static_cast<T *>(count ? try_to_allocate(count * sizeof(T), 0) : nullptr), host.release};
}

static void copy(const Queue & queue, void * to, const void * from, size_t bytes, cudaMemcpyKind kind) {
    check(cudaMemcpyAsync(to, from, bytes, kind, queue.stream), "copying values for a check");
    check(cudaStreamSynchronize(queue.stream), "waiting for values to check");
}

reference::Memory device_memory(const Queue & queue) {
    return reference::Memory(
        [queue](void * to, const void * from, size_t bytes) { copy(queue, to, from, bytes, cudaMemcpyDeviceToHost); });
}

// Copies each sequence's rows of a unified cache to `room`, and returns a tensor like `unified` that shows them.
static ggml_tensor gather(const Queue & queue, const AttentionPlan & plan, const KvCache & cache, Tensor unified,
                          uint16_t * room) {
    ggml_tensor gathered = *unified;
    gathered.data = room;
    gathered.view_src = nullptr;
    gathered.view_offs = 0;
    gathered.ne[1] = plan.cells;
    gathered.ne[3] = plan.sequences;
    gathered.nb[2] = plan.head_size * sizeof(uint16_t);
    gathered.nb[1] = plan.kv_heads * gathered.nb[2];
    gathered.nb[3] = plan.cells * gathered.nb[1];
    for (int sequence = 0; sequence < plan.sequences; ++sequence) {
        const std::vector<uint16_t> rows = reference::gather_cache(device_memory(queue), plan, cache, sequence);
        copy(queue, room + sequence * rows.size(), rows.data(), gathered.nb[3], cudaMemcpyHostToDevice);
    }
    return gathered;
}

std::vector<float> stock_attention(const flashrt_host & host, const Queue & queue, const AttentionPlan & plan,
                                   Tensor node, bool vector) {
    GGML_ASSERT(node->op == GGML_OP_FLASH_ATTN_EXT);
    const bool gathers = vector && plan.rows; // the vector kernel cannot read a unified cache
    const size_t halves = gathers ? size_t(plan.sequences) * plan.cells * plan.kv_heads * plan.head_size : 0;
    const auto out = allocate<float>(host, ggml_nelements(node));
    const auto caches = allocate<uint16_t>(host, 2 * halves);
    if (!out || (gathers && !caches)) {
        std::fprintf(stderr, "flashrt: no GPU memory for stock's attention, so a call goes unchecked\n");
        return {};
    }
    ggml_tensor twin = *node, k{}, v{};
    twin.data = out.get();
    if (gathers) {
        k = gather(queue, plan, plan.k, node->src[1], caches.get());
        v = gather(queue, plan, plan.v, node->src[2], caches.get() + halves);
        twin.src[1] = &k;
        twin.src[2] = &v;
        twin.src[5] = nullptr;
    }
    host.attend(host.backend, &twin, vector);
    return device_memory(queue).read(out.get(), ggml_nelements(node));
}

} // namespace flashrt
