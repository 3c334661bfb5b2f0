// attn, attndec, b_attn, p_attn and x_attn: FLASH_ATTN_EXT with one query for each sequence, or with many queries.
#include "ggml-impl.h"
#include "kernels/matmul/matmul.h"
#include "match/matchers.h"

namespace flashrt {

constexpr size_t kMostPartialBytes = size_t(32) << 20;

static bool has_aligned_rows(Tensor t, ggml_type type) {
    return t->type == type && t->nb[0] == ggml_type_size(type) && is_aligned(t) &&
           (t->nb[1] | t->nb[2] | t->nb[3]) % 16 == 0;
}

static bool split_like_stock(const Walk & walk, Tensor node, AttentionArgs & args) {
    args.splitting = walk.site().stock_splitting(node, args);
    return args.splitting.form || walk.decline("stock splits this attention in a way that no kernel of ours does");
}

static bool split_lone_query(const Walk & walk, Tensor node, AttentionArgs & args) {
    if (walk.site().exact && !split_like_stock(walk, node, args)) {
        return false;
    }
    if (!walk.site().exact) {
        // The vector form sums in F32 too, and is the quicker one on a short cache.
        args.splitting = args.cells < AttentionArgs::kLongCells ? walk.site().stock_splitting(node, args) : Splitting();
        if (args.splitting.form != Splitting::vector) {
            const int to_fill_gpu = std::max(2 * walk.site().device.sm_count / args.head_groups(), 1);
            args.splitting = {Splitting::mma_f32, std::min(to_fill_gpu, args.cells / Splitting::kTileCells)};
        }
    }
    return args.splitting.count <= Splitting::kMostSplits || walk.decline("there are too many splits");
}

// Each of the last few short attentions before a long one reads a slice of the long one's cache ahead.
static ReadAhead plan_read_ahead(const Walk & walk) {
    constexpr int kSlices = 3, kSlicePieces = (3 << 20) / ReadAhead::kPieceBytes; // more does not stay in an H100's L2
    const ggml_cgraph & graph = *walk.site().graph;
    for (int index = walk.last() + 1, slice = 0; index < graph.n_nodes && slice < kSlices; ++index) {
        Tensor node = graph.nodes[index], k = node->src[1], v = node->src[2], mask = node->src[3];
        if (node->op != GGML_OP_FLASH_ATTN_EXT) {
            continue;
        }
        const int first = slice++ * kSlicePieces, offset = first * ReadAhead::kPieceBytes;
        if (mask && mask->ne[0] >= AttentionArgs::kLongCells && is_aligned(k) && is_aligned(v)) {
            const auto bytes = [&](Tensor t) { return std::min(mask->ne[0] * t->nb[1], ggml_nbytes(t)); };
            const int pieces = std::min(bytes(k), bytes(v)) / ReadAhead::kPieceBytes;
            return {data_of<char>(k) + offset, data_of<char>(v) + offset, std::clamp(pieces - first, 0, kSlicePieces)};
        }
    }
    return {};
}

// Stock spreads a long cache evenly over the SMs, and this kernel does so only with its tiles of rows.
static bool split_exact_prefill(const Walk & walk, Tensor node, AttentionArgs & args) {
    if (args.tiles() > AttentionArgs::kMostTiles || !split_like_stock(walk, node, args)) {
        return false;
    }
    const size_t blocks = size_t(args.row_groups()) * args.row_runs() * args.sequences;
    const bool fills_waves = 5 * blocks >= 4 * round_up(blocks, 2 * walk.site().device.sm_count);
    return fills_waves || args.cells <= 2048 || walk.decline("few queries read a long cache");
}

static bool suits_decode(const Walk & walk, const AttentionArgs & args) {
    return args.partials() * (args.head_size + 2) * sizeof(float) <= kMostPartialBytes ||
           walk.decline("the splits would need more than 32 MiB of scratch");
}

static bool suits_prefill(const Walk & walk, const AttentionArgs & args) {
    const Device & device = walk.site().device;
    if (!device.wgmma || args.heads / args.kv_heads > AttentionArgs::kRunRows ||
        args.tiles() > AttentionArgs::kMostTiles) {
        return walk.decline("prefill attention needs Hopper, and at most 524,288 cells");
    }
    // Stock splits the cache among idle SMs, and this kernel does not.
    const bool fills_gpu = 2 * args.runs() * args.kv_heads * args.sequences >= device.sm_count;
    return fills_gpu || args.cells <= 2048 || walk.decline("few queries read a long cache");
}

bool match_attention(Walk & walk, Plan & plan) {
    Tensor node = walk.take(GGML_OP_FLASH_ATTN_EXT);
    const int tokens = node ? node->ne[2] * node->ne[3] : 0;
    if (!walk.takes_tokens(tokens) || (node->ne[2] > 1) != batched::is_wide(tokens)) {
        return false;
    }
    Tensor q = node->src[0], k = node->src[1], v = node->src[2], mask = node->src[3], sinks = node->src[4],
           rows = node->src[5];
    const int head_size = q->ne[0], sequences = q->ne[3];
    if (q->ne[1] == 1 && sequences > 1 && sequences > walk.site().most_attention_sequences) {
        return walk.decline("there are more sequences than FRT_B_ATTN_MAX_SEQ");
    }
    if (!has_aligned_rows(q, GGML_TYPE_F32) || !has_aligned_rows(k, GGML_TYPE_F16) ||
        !has_aligned_rows(v, GGML_TYPE_F16) || (head_size != 64 && head_size != 128) || !ggml_are_same_shape(k, v) ||
        k->ne[3] != (rows ? 1 : sequences)) {
        return walk.decline("the cache is not F16 with heads of 64 or 128");
    }
    if (ggml_get_op_params_f32(node, 1) != 0.0f || ggml_get_op_params_f32(node, 2) != 0.0f) {
        return walk.decline("it has ALiBi or a soft cap");
    }
    const int cells = rows ? rows->ne[0] : k->ne[1];
    if (!mask || !has_aligned_rows(mask, GGML_TYPE_F16) || mask->ne[0] != cells || mask->ne[2] != 1 ||
        mask->ne[3] != sequences || cells % AttentionArgs::kSplitCells || (rows && !ggml_is_contiguous(rows))) {
        return walk.decline("the mask is not one padded row for each sequence");
    }
    const auto cache = [&](Tensor t) { return KvCache{data_of<char>(t), t->nb[1], t->nb[2], rows ? 0 : t->nb[3]}; };
    AttentionArgs args{head_size,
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
                       mask->nb[3] / sizeof(uint16_t),
                       data_of<int32_t>(rows),
                       data_of(sinks),
                       data_of(node),
                       int(q->ne[1]),
                       q->nb[1] / sizeof(float),
                       mask->nb[1] / sizeof(uint16_t)};
    args.mask_is_input = mask->op == GGML_OP_NONE;
    if (tokens == 1 || walk.site().exact) {
        if (walk.site().device.shared_bytes < Splitting::kSharedBytes) {
            return walk.decline("a tile of the cache does not fit in shared memory");
        }
        if (!(tokens == 1 ? split_lone_query : split_exact_prefill)(walk, node, args)) {
            return false;
        }
    } else if (!(args.queries == 1 ? suits_decode : suits_prefill)(walk, args)) {
        return false;
    }
    if (tokens == 1 && cells < AttentionArgs::kLongCells) {
        args.ahead = plan_read_ahead(walk);
    }
    plan = args;
    return walk.seal({node});
}

} // namespace flashrt
