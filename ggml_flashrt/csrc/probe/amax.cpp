// The largest magnitudes of weights and of the inputs of their products, for FP8 calibration.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "ggml-backend.h"
#include "probe/probe.h"
#include "probe/weight_name.h"

struct frt_input_amax {
    char weight[256]; // the name of a product's first operand
    float amax;       // of its second
    bool dense;       // one matrix meets every token, as it does not among experts
    uint64_t work;    // multiplications
};

// Products in the order in which they ran. `count` goes on past `capacity`, so the caller can tell.
struct frt_amax_log {
    frt_input_amax * entries;
    uint64_t capacity;
    uint64_t count;
};

// The amax of `count` values, in whole blocks of `type`. Infinite if any is not finite; negative if ggml cannot
// widen the type.
PROBE_API float frt_amax(ggml_type type, const void * data, int64_t count) {
    const float * values = static_cast<const float *>(data);
    std::vector<float> widened;
    if (type != GGML_TYPE_F32) {
        const ggml_to_float_t widen = ggml_get_type_traits(type)->to_float;
        if (!widen) {
            return -1.0f;
        }
        widened.resize(count);
        widen(data, widened.data(), count);
        values = widened.data();
    }
    float amax = 0.0f;
    for (int64_t i = 0; i < count; ++i) {
        if (!std::isfinite(values[i])) {
            return INFINITY;
        }
        amax = std::max(amax, std::fabs(values[i]));
    }
    return amax;
}

// A ggml_backend_sched_eval_callback whose state is a frt_amax_log.
PROBE_API bool frt_watch_amax(ggml_tensor * node, bool ask, void * state) {
    if (ask) {
        const bool product = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
        return product && node->src[0]->op == GGML_OP_NONE && !ggml_is_empty(node);
    }
    const ggml_tensor * input = node->src[1];
    std::vector<char> bytes(ggml_nbytes(input));
    ggml_backend_tensor_get(input, bytes.data(), 0, bytes.size());
    float amax = 0.0f;
    // Row by row, because the gaps in a view hold values that the product does not read.
    for (int64_t i3 = 0; i3 < input->ne[3]; ++i3) {
        for (int64_t i2 = 0; i2 < input->ne[2]; ++i2) {
            for (int64_t i1 = 0; i1 < input->ne[1]; ++i1) {
                const char * row = bytes.data() + i1 * input->nb[1] + i2 * input->nb[2] + i3 * input->nb[3];
                amax = std::max(amax, frt_amax(input->type, row, input->ne[0]));
            }
        }
    }
    frt_amax_log & log = *static_cast<frt_amax_log *>(state);
    if (log.count < log.capacity) {
        frt_input_amax & entry = log.entries[log.count];
        const std::string_view name = weight_name(node->src[0]);
        std::snprintf(entry.weight, sizeof(entry.weight), "%.*s", int(name.size()), name.data());
        entry.amax = amax;
        entry.dense = node->op == GGML_OP_MUL_MAT && ggml_is_matrix(node->src[0]);
        entry.work = input->ne[0] * ggml_nelements(node);
    }
    log.count += 1;
    return true;
}
