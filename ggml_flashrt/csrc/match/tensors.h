// Questions about single ggml tensors.
#pragma once

#include <cstdint>

#include "ggml-backend.h"
#include "ggml.h"

namespace flashrt {

using Tensor = const ggml_tensor *;

inline bool is_view(Tensor t) {
    return t->op == GGML_OP_RESHAPE || t->op == GGML_OP_VIEW || t->op == GGML_OP_PERMUTE || t->op == GGML_OP_TRANSPOSE;
}

inline bool is_idle(Tensor t) {
    return is_view(t) || ggml_is_empty(t);
}

inline bool is_product(Tensor t) {
    return t->op == GGML_OP_MUL_MAT || t->op == GGML_OP_MUL_MAT_ID;
}

// The host rotates what goes into a quantized cache, by a product that it does not really compute.
inline bool is_rotation(Tensor product) {
    return product->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD;
}

inline int tokens_of(Tensor product) {
    return product->ne[product->op == GGML_OP_MUL_MAT ? 1 : 2];
}

// The tensor that `t` shows some part of.
inline Tensor viewed(Tensor t) {
    while (is_view(t)) {
        t = t->src[0];
    }
    return t;
}

// The tensor whose values `t` shows, all of them and in the same order.
inline Tensor origin(Tensor t) {
    while (t && (t->op == GGML_OP_RESHAPE || t->op == GGML_OP_VIEW) && t->data == t->src[0]->data &&
           ggml_is_contiguous(t) && ggml_is_contiguous(t->src[0]) && ggml_nelements(t) == ggml_nelements(t->src[0])) {
        t = t->src[0];
    }
    return t;
}

inline bool is_aligned(Tensor t) {
    return reinterpret_cast<uintptr_t>(t->data) % 16 == 0;
}

// Exactly `count` F32 values, back to back.
inline bool is_floats(Tensor t, int64_t count) {
    return t && t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && ggml_nelements(t) == count;
}

// One F32 value for each column, which ggml repeats over rows.
inline bool is_row(Tensor t, int64_t width) {
    return is_floats(t, width) && t->ne[0] == width;
}

inline bool has_usage(Tensor t, ggml_backend_buffer_usage usage) {
    return t->buffer && ggml_backend_buffer_get_usage(t->buffer) == usage;
}

// Absent, or a model weight in place. A scheduler's copy of one is not: its memory is reused.
inline bool is_constant(Tensor t) {
    return !t || (t->op == GGML_OP_NONE && has_usage(t, GGML_BACKEND_BUFFER_USAGE_WEIGHTS));
}

// Counts the padding that the buffer adds, as the host's own check does.
inline bool overlap(Tensor a, Tensor b) {
    const auto start = [](Tensor t) { return reinterpret_cast<uintptr_t>(t->data); };
    const auto end = [&](Tensor t) {
        return start(t) + (t->buffer ? ggml_backend_buffer_get_alloc_size(t->buffer, t) : ggml_nbytes(t));
    };
    return a && b && start(a) < end(b) && start(b) < end(a);
}

// The operand of a binary node that is not `known`, or null.
inline Tensor other_operand(Tensor node, Tensor known) {
    return node->src[0] == known ? node->src[1] : node->src[1] == known ? node->src[0] : nullptr;
}

template <typename T = float>
T * data_of(Tensor t) {
    return t ? static_cast<T *>(t->data) : nullptr;
}

} // namespace flashrt
