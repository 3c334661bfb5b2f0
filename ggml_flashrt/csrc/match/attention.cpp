// attn, attndec, b_attn, p_attn and x_attn: FLASH_ATTN_EXT.
#include <algorithm>

#include "ggml-impl.h"
#include "match/matchers.h"
#include "plan/staging.h"

namespace flashrt {

static bool has_aligned_rows(Tensor t, ggml_type type) {
    const int unit = ggml_is_quantized(type) ? head_unit_bytes(t->ne[0]) : 16;
    return t->type == type && t->nb[0] == ggml_type_size(type) && is_aligned(t) &&
           (t->nb[1] | t->nb[2] | t->nb[3]) % unit == 0;
}

// Each of the last few short attentions before a long one reads a slice of the long one's cache ahead.
static ReadAhead plan_read_ahead(const Walk & walk) {
    constexpr int kSlices = 3;
    const Tuning & tuning = walk.site().device.tuning;
    const int slice_pieces = tuning.read_ahead_bytes / ReadAhead::kPieceBytes;
    const ggml_cgraph & graph = *walk.site().graph;
    for (int index = walk.last() + 1, slice = 0; index < graph.n_nodes && slice < kSlices; ++index) {
        Tensor node = graph.nodes[index], k = node->src[1], v = node->src[2], mask = node->src[3];
        if (node->op != GGML_OP_FLASH_ATTN_EXT) {
            continue;
        }
        const int first = slice++ * slice_pieces, offset = first * ReadAhead::kPieceBytes;
        if (mask && mask->ne[0] >= tuning.long_cells && is_aligned(k) && is_aligned(v)) {
            const auto bytes = [&](Tensor t) { return std::min(mask->ne[0] * t->nb[1], ggml_nbytes(t)); };
            const int pieces = std::min(bytes(k), bytes(v)) / ReadAhead::kPieceBytes;
            return {data_of<char>(k) + offset, data_of<char>(v) + offset, std::clamp(pieces - first, 0, slice_pieces)};
        }
    }
    return {};
}

bool match_attention(Walk & walk, Plan & plan) {
    Tensor node = walk.take(GGML_OP_FLASH_ATTN_EXT);
    const int tokens = node ? node->ne[2] * node->ne[3] : 0;
    if (!walk.takes_tokens(tokens) || (node->ne[2] == 1 && batched::is_wide(tokens))) {
        return false;
    }
    Tensor q = node->src[0], k = node->src[1], v = node->src[2], mask = node->src[3], sinks = node->src[4],
           rows = node->src[5];
    const int head_size = q->ne[0], sequences = q->ne[3];
    if (q->ne[1] == 1 && sequences > 1 && sequences > walk.site().most_attention_sequences) {
        return walk.decline("there are more sequences than FRT_B_ATTN_MAX_SEQ");
    }
    if (ggml_get_op_params_f32(node, 1) != 0.0f) {
        return walk.decline("it has ALiBi");
    }
    if (head_size > 128 && ggml_get_op_params_i32(node, 4)) {
        return walk.decline("stock may gather the few cells that its mask shows");
    }
    if (head_size > 128 && walk.exact() && batched::is_wide(tokens)) {
        return walk.decline("in prefill, only heads of 64 or 128 keep stock's bits");
    }
    const int cells = rows ? rows->ne[0] : k->ne[1];
    if (!mask && (walk.exact() || !batched::is_wide(tokens))) {
        return walk.decline("it has no mask");
    }
    if (mask &&
        (!has_aligned_rows(mask, GGML_TYPE_F16) || mask->ne[0] != cells || mask->ne[2] != 1 ||
         mask->ne[3] != sequences || cells % AttentionPlan::kPaddedCells || (rows && !ggml_is_contiguous(rows)))) {
        return walk.decline("the mask is not one padded row for each sequence");
    }
    const auto mask_stride = [&](int axis) { return mask ? mask->nb[axis] / sizeof(uint16_t) : 0; };
    const auto cache = [&](Tensor t) {
        return KvCache{data_of<char>(t), t->nb[1], t->nb[2], rows ? 0 : t->nb[3], t->type};
    };
    AttentionPlan args{head_size,
                       int(q->ne[2]),
                       int(k->ne[2]),
                       sequences,
                       cells,
                       ggml_get_op_params_f32(node, 0),
                       data_of(q),
                       q->nb[2] / sizeof(float),
                       q->nb[3] / sizeof(float),
                       cache(k),
                       cache(v),
                       data_of<uint16_t>(mask),
                       mask_stride(3),
                       data_of<int32_t>(rows),
                       data_of(sinks),
                       data_of(node),
                       int(q->ne[1]),
                       q->nb[1] / sizeof(float),
                       mask_stride(1)};
    if ((args.cap = ggml_get_op_params_f32(node, 2))) {
        args.scale /= args.cap;
    }
    args.mask_is_input = mask && mask->op == GGML_OP_NONE;
    args.overwrites_input = overlap(node, q);
    const Site & site = walk.site();
    if (const char * reason = site.cache_refusal(args, site.device)) {
        return walk.decline(reason);
    }
    if (!has_aligned_rows(q, GGML_TYPE_F32) || !has_aligned_rows(k, k->type) || !has_aligned_rows(v, v->type) ||
        !ggml_are_same_shape(k, v) || k->ne[3] != (rows ? 1 : sequences)) {
        return walk.decline("the queries or the cache are misaligned, or K and V differ in shape");
    }
    const bool is_short = tokens == 1 && site.level != Level::invariant && cells < site.device.tuning.long_cells;
    if (walk.exact() || is_short) {
        args.splitting = site.stock_splitting(node, args);
    }
    if (is_short) {
        args.ahead = plan_read_ahead(walk);
    }
    plan = args;
    return walk.seal({node});
}

} // namespace flashrt
