#include "match/state.h"

#include <algorithm>
#include <climits>

#include "ggml-impl.h"

namespace flashrt {

constexpr int kPast = RecurrentPlan::kTaps - 1;

int64_t offset_of(Tensor view) {
    return data_of(view) - data_of(viewed(view));
}

bool shows(Tensor t, Tensor base, int64_t offset, Extents shape, Extents strides) {
    bool same = t->type == GGML_TYPE_F32 && viewed(t) == base && offset_of(t) == offset;
    for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
        same &= t->ne[axis] == shape[axis] && (shape[axis] == 1 || t->nb[axis] == strides[axis] * sizeof(float));
    }
    return same;
}

Tensor take_clearing(Walk & walk, std::vector<Tensor> & written) {
    return written.emplace_back(walk.take(GGML_OP_FILL));
}

bool read_from(StateRows & rows, Tensor table, int64_t width, Tensor clearing) {
    Tensor cache = viewed(table);
    rows.cache = data_of(table);
    rows.width = width;
    rows.zeroed = data_of(clearing);
    return cache->op == GGML_OP_NONE && origin(table) == cache && cache->type == GGML_TYPE_F32 && is_aligned(cache) &&
           width % 4 == 0 && width <= INT_MAX &&
           (!clearing ||
            (clearing->view_src == cache && ggml_nelements(clearing) == width && !ggml_get_op_params_i32(clearing, 0)));
}

Tensor take_gather(Walk & walk, StateRows & rows, Tensor & sources, std::vector<Tensor> & written) {
    Tensor clearing = take_clearing(walk, written), gather = walk.take(GGML_OP_GET_ROWS);
    if (!gather || !gather_of(gather) || !read_from(rows, gather->src[0], gather->ne[0], clearing) ||
        (sources && sources != gather->src[1])) {
        return nullptr;
    }
    sources = gather->src[1];
    return gather;
}

// Takes the nodes that count down from the oldest snapshot to zero, and returns the integers.
static Tensor take_countdown(Walk & walk) {
    Tensor up = walk.take(GGML_OP_ARANGE), down = up ? walk.take(GGML_OP_SCALE, up) : nullptr;
    Tensor cast = down ? walk.peek(GGML_OP_CPY) : nullptr;
    if (!cast || cast->src[0] != down || cast->type != GGML_TYPE_I32 || ggml_get_op_params_f32(up, 0) != 0.0f ||
        ggml_get_op_params_f32(up, 2) != 1.0f || affine_of(down).factor != -1.0f ||
        affine_of(down).offset != up->ne[0] - 1) {
        return nullptr;
    }
    walk.advance();
    return cast;
}

// Whether the rows that are written are whole rows of the cache that is read, and apart from each other.
static bool write_to(StateRows & rows, Tensor target, size_t snapshot_stride, const RecurrentPlan & plan) {
    rows.out = data_of(target);
    rows.snapshot_stride = plan.snapshots > 1 ? snapshot_stride : 0;
    return (!rows.cache || data_of(viewed(target)) == rows.cache) && viewed(target)->op == GGML_OP_NONE &&
           offset_of(target) % rows.width == 0 && rows.snapshot_stride % rows.width == 0 &&
           (plan.snapshots == 1 || snapshot_stride >= size_t(plan.sequences) * rows.width);
}

Tensor take_history(Walk & walk, RecurrentPlan & plan, std::vector<Tensor> & written) {
    Tensor joined = walk.take(GGML_OP_CONCAT);
    if (!joined || ggml_get_op_params_i32(joined, 0) != 0 || joined->src[0]->ne[0] != kPast || joined->ne[3] != 1) {
        return nullptr;
    }
    const int64_t length = joined->ne[0], steps = length - kPast, channels = joined->ne[1], sequences = joined->ne[2];
    const int64_t width = plan.history.width = kPast * channels;
    plan.sequences = sequences;
    plan.tokens = steps * sequences;
    Tensor countdown = walk.peek(GGML_OP_ARANGE) ? take_countdown(walk) : nullptr;
    Tensor store = walk.peek(countdown ? GGML_OP_SET_ROWS : GGML_OP_CPY);
    if (!store || !walk.takes_tokens(plan.tokens)) {
        return nullptr;
    }
    walk.advance();
    written.push_back(store);
    Tensor ends = store->src[0], target = store->src[countdown ? 2 : 1], cache = viewed(target);
    const int64_t kept = plan.snapshots = countdown ? ends->ne[1] : 1, apart = target->nb[1] / sizeof(float);
    if (!countdown) {
        return shows(ends, joined, steps, {kPast, channels, sequences, 1}, {1, length, length * channels}) &&
                       shows(target, cache, offset_of(target), {width, sequences, 1, 1}, {1, width}) &&
                       write_to(plan.history, target, 0, plan)
                   ? joined
                   : nullptr;
    }
    Tensor order = store->src[1];
    const bool keeps_ends =
        kept <= steps && viewed(order) == countdown && offset_of(order) == countdown->ne[0] - kept &&
        ggml_nelements(order) == kept &&
        shows(ends, joined, steps - kept + 1, {kPast, kept, channels, sequences}, {1, 1, length, length * channels}) &&
        shows(target, cache, offset_of(target), {kPast, target->ne[1], channels, sequences}, {1, apart, kPast, width});
    return keeps_ends && write_to(plan.history, target, apart, plan) ? joined : nullptr;
}

bool take_state_store(Walk & walk, Tensor scan, RecurrentPlan & plan, std::vector<Tensor> & written) {
    Tensor store = walk.peek(GGML_OP_CPY);
    if (!store) {
        return false;
    }
    walk.advance();
    written.push_back(store);
    Tensor states = store->src[0], target = store->src[1];
    const int64_t width = plan.state.width, apart = target->nb[2] / sizeof(float);
    return plan.snapshots == std::min(plan.steps(), ggml_get_op_params_i32(scan, 0)) && viewed(states) == scan &&
           offset_of(states) == int64_t(plan.tokens) * plan.columns() &&
           is_floats(states, width * plan.sequences * plan.snapshots) &&
           shows(target, viewed(target), offset_of(target), {width, plan.sequences, plan.snapshots, 1},
                 {1, width, apart}) &&
           write_to(plan.state, target, apart, plan);
}

} // namespace flashrt
