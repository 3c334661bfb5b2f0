// Evaluation callbacks that cut a graph and read tensors, as llama-imatrix and debuggers do.
#include <cstdint>
#include <vector>

#include "ggml-backend.h"
#include "probe/probe.h"

PROBE_API uint64_t frt_fnv1a(const void * data, size_t bytes);

struct frt_watch {
    uint64_t period; // read every period-th node; with 0, read each product and its input
    uint64_t asked;
    uint64_t digest; // of all that was read
};

static void read(const ggml_tensor * tensor, frt_watch & watch) {
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    watch.digest = 31 * watch.digest + frt_fnv1a(bytes.data(), bytes.size());
}

// A ggml_backend_sched_eval_callback.
PROBE_API bool frt_watch_node(ggml_tensor * node, bool ask, void * state) {
    frt_watch & watch = *static_cast<frt_watch *>(state);
    if (ask) {
        return watch.period ? !node->view_src && ++watch.asked % watch.period == 0
                            : node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    }
    read(node, watch);
    if (!watch.period && ggml_is_contiguous(node->src[1])) {
        read(node->src[1], watch);
    }
    return true;
}
