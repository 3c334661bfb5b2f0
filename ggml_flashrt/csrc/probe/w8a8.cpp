// Emulation of W8A8 products in the host's evaluation callback, to measure what FP8 does to a model.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "core/fp8.h"
#include "ggml-backend.h"
#include "probe/probe.h"
#include "probe/weight_name.h"

namespace fp8 = flashrt::fp8;

// Rounds values over `scale` to E4M3, in place, and returns how many saturated.
PROBE_API uint64_t frt_fp8_round(float * values, int64_t count, float scale) {
    const float inverse = fp8::inverse(scale);
    uint64_t saturated = 0;
    for (int64_t i = 0; i < count; ++i) {
        const float scaled = values[i] * inverse;
        saturated += fp8::saturates(scaled);
        values[i] = fp8::nearest(scaled);
    }
    return saturated;
}

PROBE_API float frt_fp8_scale(float amax) {
    return fp8::scale(amax);
}

PROBE_API float frt_fp8_alpha(float input_scale, float weight_scale) {
    return fp8::alpha(input_scale, weight_scale);
}

struct frt_w8a8_product {
    const char * weight; // its GGUF name
    float input_scale;
    float weight_scale;
    uint64_t saturated; // values of its input, so far
};

struct frt_w8a8 {
    ggml_backend_t cpu; // does the products, wherever the model is
    frt_w8a8_product * products;
    uint64_t count;
};

namespace {

// One operand on its way to E4M3. The host's own tensor is only read, because other nodes may need it as it is.
class Operand {
public:
    Operand(const ggml_tensor * source, float scale) : source(source), scale(scale), bytes(source->data) {
        if (!ggml_backend_buffer_is_host(source->buffer)) {
            copy.resize(ggml_nbytes(source));
            ggml_backend_tensor_get(source, copy.data(), 0, copy.size());
            bytes = copy.data();
        }
    }

    // A node that holds the E4M3 values as F32, in which their products are exact.
    ggml_tensor * rounded(ggml_context * context) {
        return ggml_custom_4d(context, GGML_TYPE_F32, source->ne[0], ggml_nrows(source), 1, 1, nullptr, 0, round_rows,
                              GGML_N_TASKS_MAX, this);
    }

    std::atomic<uint64_t> saturated{0};

private:
    static void round_rows(ggml_tensor * out, int thread, int threads, void * state) {
        Operand & operand = *static_cast<Operand *>(state);
        const ggml_tensor * source = operand.source;
        const int64_t width = out->ne[0], *ne = source->ne;
        uint64_t saturated = 0;
        for (int64_t row = out->ne[1] * thread / threads; row < out->ne[1] * (thread + 1) / threads; ++row) {
            const char * stored = static_cast<const char *>(operand.bytes) + row % ne[1] * source->nb[1] +
                                  row / ne[1] % ne[2] * source->nb[2] + row / ne[1] / ne[2] * source->nb[3];
            float * values = static_cast<float *>(out->data) + row * width;
            if (source->type == GGML_TYPE_F32) {
                std::memcpy(values, stored, width * sizeof(float));
            } else {
                ggml_get_type_traits(source->type)->to_float(stored, values, width);
            }
            saturated += frt_fp8_round(values, width, operand.scale);
        }
        operand.saturated += saturated;
    }

    const ggml_tensor * source;
    float scale;
    const void * bytes;
    std::vector<char> copy;
};

void multiply(ggml_backend_t cpu, ggml_tensor * node, frt_w8a8_product & product) {
    constexpr int kNodes = 8;
    const int64_t floats = ggml_nelements(node->src[0]) + ggml_nelements(node->src[1]) + ggml_nelements(node);
    static thread_local std::vector<char> arena; // kept, because fresh pages would cost as much as the rounding
    arena.resize(std::max(arena.size(), floats * sizeof(float) + kNodes * ggml_tensor_overhead() +
                                            ggml_graph_overhead_custom(kNodes, false)));
    ggml_context * context = ggml_init({arena.size(), arena.data(), false});
    Operand weight(node->src[0], product.weight_scale), input(node->src[1], product.input_scale);
    ggml_tensor * sums = ggml_mul_mat(context, weight.rounded(context), input.rounded(context));
    ggml_tensor * result = ggml_scale_inplace(context, sums, fp8::alpha(product.input_scale, product.weight_scale));
    ggml_cgraph * graph = ggml_new_graph_custom(context, kNodes, false);
    ggml_build_forward_expand(graph, result);
    GGML_ASSERT(ggml_backend_graph_compute(cpu, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_tensor_set(node, result->data, 0, ggml_nbytes(node));
    ggml_free(context);
    product.saturated += input.saturated;
}

frt_w8a8_product * find_product(const frt_w8a8 & emulation, const ggml_tensor * weight) {
    const std::string_view name = weight_name(weight);
    frt_w8a8_product * end = emulation.products + emulation.count;
    frt_w8a8_product * found =
        std::find_if(emulation.products, end, [&](auto & entry) { return entry.weight == name; });
    return found == end ? nullptr : found;
}

} // namespace

// A ggml_backend_sched_eval_callback whose state is a frt_w8a8. The host runs up to a listed product, and skips it.
PROBE_API bool frt_emulate_w8a8(ggml_tensor * node, bool ask, void * state) {
    const frt_w8a8 & emulation = *static_cast<frt_w8a8 *>(state);
    if (ask) {
        if (node->op != GGML_OP_MUL_MAT || ggml_is_empty(node) || !find_product(emulation, node->src[0])) {
            return false;
        }
        node->op = GGML_OP_NONE;
    } else {
        node->op = GGML_OP_MUL_MAT; // the host reuses its graph
        multiply(emulation.cpu, node, *find_product(emulation, node->src[0]));
    }
    return true;
}
