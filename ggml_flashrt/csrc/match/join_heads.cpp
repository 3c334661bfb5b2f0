#include "match/join_heads.h"

#include <algorithm>

namespace flashrt {

// The row of a projection's cache that attention sees as cell 0, if it reads that cache row by row.
static std::optional<int64_t> first_row(const HeadOps & ops, const KvCache & cache, int head_size) {
    const int64_t offset = cache.data - static_cast<const char *>(ops.out), row_bytes = ops.cache_row_bytes;
    if (!ops.cache_rows || cache.cell_stride != ops.cache_row_bytes || offset % row_bytes ||
        cache.type != ops.cache_type || cache.head_stride != ggml_row_size(cache.type, head_size)) {
        return {};
    }
    return offset / row_bytes;
}

std::optional<JoinedHeads> join_heads(const NormedPlan & normed, const AttentionPlan & attention, Tensor node) {
    const int size = attention.head_size;
    const auto overwritten = [&](const void * input) {
        return input >= attention.out && input < attention.out + attention.heads * size;
    };
    JoinedHeads joined{attention};
    HeadsPlan & heads = joined.heads;
    heads.constant = normed.constant;
    for (int role = 0; role < 3; ++role) {
        Tensor source = node->src[role]->view_src ? node->src[role]->view_src : node->src[role];
        const HeadOps * lanes = normed.heads.ops;
        const int lane = joined.lanes[role] =
            std::find_if(lanes, lanes + 3, [&](const HeadOps & ops) { return ops.out == source->data; }) - lanes;
        if (lane == 3 || std::count(joined.lanes, joined.lanes + role, lane)) {
            return {};
        }
        HeadOps & ops = heads.ops[role] = lanes[lane];
        const auto row = role ? first_row(ops, role == 1 ? attention.k : attention.v, size) : std::nullopt;
        const bool read_whole =
            role ? row.has_value()
                 : !ops.cache_rows && ops.out == attention.q && attention.q_head_stride == size_t(size);
        if (!read_whole ||
            normed.heads.heads[lane] * ops.head_size != (role ? attention.kv_heads : attention.heads) * size ||
            (ops.head_size != size && (ops.norm.weight || ops.bare_norm || ops.rope.positions)) ||
            (ops.rotation && size % ops.rotation) || overwritten(ops.rope.positions) || overwritten(ops.cache_rows)) {
            return {};
        }
        ops.head_size = size;
        if (role) {
            joined.first_rows[role - 1] = *row;
        }
    }
    return joined;
}

} // namespace flashrt
