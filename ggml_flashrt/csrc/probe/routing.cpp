// An evaluation callback that counts the experts that a batch touches.
#include <cstdint>
#include <set>
#include <vector>

#include "ggml-backend.h"
#include "probe/probe.h"

struct frt_routing {
    uint64_t products; // MUL_MAT_ID nodes seen
    uint64_t experts;  // the sum of their distinct experts
};

// A ggml_backend_sched_eval_callback.
PROBE_API bool frt_count_experts(ggml_tensor * node, bool ask, void * state) {
    if (ask) {
        return node->op == GGML_OP_MUL_MAT_ID;
    }
    const ggml_tensor * ids = node->src[2];
    std::vector<int32_t> row(ids->ne[0]);
    std::set<int32_t> distinct;
    for (int64_t token = 0; token < ids->ne[1]; ++token) {
        ggml_backend_tensor_get(ids, row.data(), token * ids->nb[1], row.size() * sizeof(int32_t));
        distinct.insert(row.begin(), row.end());
    }
    frt_routing & routing = *static_cast<frt_routing *>(state);
    routing.products += 1;
    routing.experts += distinct.size();
    return true;
}
