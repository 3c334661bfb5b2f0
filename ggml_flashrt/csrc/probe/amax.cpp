// The largest magnitudes of weights and of the inputs of their products, for FP8 calibration.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "core/fp8.h"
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

// Magnitudes are compared as integers, which the compiler does in vectors, and which puts NaN above infinity.
static float largest_magnitude(const float * values, int64_t count) {
    using flashrt::fp8::bit_cast;
    int32_t largest = 0;
    for (int64_t i = 0; i < count; ++i) {
        largest = std::max(largest, bit_cast<int32_t>(values[i]) & INT32_MAX);
    }
    return bit_cast<float>(std::min(largest, bit_cast<int32_t>(INFINITY)));
}

// The amax of `count` values, in whole blocks of `type`. Infinite if any is not finite; negative if ggml cannot
// widen the type.
PROBE_API float frt_amax(ggml_type type, const void * data, int64_t count) {
    if (type == GGML_TYPE_F32) {
        return largest_magnitude(static_cast<const float *>(data), count);
    }
    const ggml_to_float_t widen = ggml_get_type_traits(type)->to_float;
    if (!widen) {
        return -1.0f;
    }
    constexpr int64_t kPiece = 4096; // whole blocks of every type, and within the L1 cache
    float widened[kPiece], amax = 0.0f;
    for (int64_t done = 0; done < count; done += kPiece) {
        const int64_t size = std::min(kPiece, count - done);
        widen(static_cast<const char *>(data) + ggml_row_size(type, done), widened, size);
        amax = std::max(amax, largest_magnitude(widened, size));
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
