#include "match/stock_rules.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "ggml-impl.h"
#include "plan/staging.h"

namespace flashrt {

constexpr int kMostRoutedVectorTokens = 8;

const char * stock_leaves_vector_order(Tensor product, const Device & device) {
    const ggml_type type = product->src[0]->type;
    const bool routed = product->op == GGML_OP_MUL_MAT_ID, is_fp4 = type == GGML_TYPE_NVFP4 || type == GGML_TYPE_MXFP4;
    if (routed && !ggml_is_quantized(type) && type != GGML_TYPE_F8_E4M3) {
        return "stock takes these experts on its tensor cores";
    }
    if (type == GGML_TYPE_F16 && ggml_prec_get_acc(product) != GGML_PREC_UNDEFINED) {
        return "stock's precision for this product depends on what follows it";
    }
    const bool may_widen = device.compute_capability == 121 && !routed && ggml_is_quantized(type) && !is_fp4;
    return may_widen ? "on this GPU stock may take eight warps for a row" : nullptr;
}

bool stock_has_native_fp4(Tensor node, const Device & device) {
    return device.compute_capability / 10 == 12 && is_product(node) && tokens_of(node) > kMostRoutedVectorTokens &&
           (node->src[0]->type == GGML_TYPE_NVFP4 || node->src[0]->type == GGML_TYPE_MXFP4) &&
           ggml_prec_get_src(node, 1) != GGML_PREC_Q8;
}

bool stock_fuses_scale(Tensor weight) {
    return weight->type == GGML_TYPE_NVFP4 || weight->type == GGML_TYPE_F8_E4M3;
}

// The product that `t` is the scaled and biased value of, and the steps between them.
struct Lane {
    Tensor product = nullptr;
    bool scaled = false, biased = false;
};

static Lane lane_behind(Tensor t) {
    Lane lane;
    if ((lane.biased = t && (t->op == GGML_OP_ADD || t->op == GGML_OP_ADD_ID))) {
        t = t->src[0];
    }
    if ((lane.scaled = t && t->op == GGML_OP_MUL)) {
        t = t->src[0];
    }
    lane.product = t && is_product(t) ? t : nullptr;
    return lane;
}

bool stock_fuses_glu(const Walk & walk, int first, Tensor glu) {
    const Lane gate = lane_behind(glu->src[0]), up = lane_behind(glu->src[1]);
    return gate.product && up.product && gate.scaled == up.scaled && gate.biased == up.biased &&
           gate.product->src[1] == up.product->src[1] && gate.product->src[0]->type == up.product->src[0]->type &&
           (!gate.scaled || stock_fuses_scale(gate.product->src[0])) && walk.stock_fuses(first, {glu});
}

int end_of_stock_glu(Site site) {
    Tensor first = site.graph->nodes[site.first];
    const bool routed = first->op == GGML_OP_MUL_MAT_ID;
    if (!is_product(first) || tokens_of(first) > (routed ? kMostRoutedVectorTokens : 1)) {
        return site.first;
    }
    Walk walk(site);
    for (int side = 0; side < 2 && walk.take(first->op); ++side) {
        for (ggml_op op : {GGML_OP_REPEAT, GGML_OP_GET_ROWS, GGML_OP_MUL, routed ? GGML_OP_ADD_ID : GGML_OP_ADD}) {
            walk.take(op);
        }
    }
    Tensor glu = walk.take(GGML_OP_GLU);
    return glu && stock_fuses_glu(walk, site.first, glu) ? walk.last() : site.first;
}

const char * stock_rounds_glu_otherwise(const Weights & gate, const Weights & up, const Activation & activation,
                                        bool fused) {
    if (((gate.scale && gate.bias) || (up.scale && up.bias)) && !(fused && gate.format == GGML_TYPE_NVFP4)) {
        return "stock rounds between scale and bias here";
    }
    if (activation.kind == Activation::clamped_swiglu && !(activation.alpha == 1.702f && activation.limit == 7.0f)) {
        return "stock's fused GLU ignores this slope and limit";
    }
    return nullptr;
}

bool stock_norms_by_quads(Tensor in) {
    return in->type == GGML_TYPE_F32 && in->nb[0] == sizeof(float) && is_aligned(in) && in->ne[0] % 4 == 0 &&
           in->ne[0] <= kMaxNormWidth && (in->nb[1] | in->nb[2] | in->nb[3]) % 16 == 0;
}

bool stock_fuses_norm_and_add(const Walk & walk) {
    const int first = walk.last() - 2;
    return first >= walk.site().first && ggml_is_contiguous(walk.last_node()->src[0]) &&
           ggml_can_fuse(walk.site().graph, first, {GGML_OP_RMS_NORM, GGML_OP_MUL, GGML_OP_ADD});
}

bool stock_may_fuse(Tensor last, Tensor next) {
    switch (next ? next->op : GGML_OP_NONE) {
    case GGML_OP_ROPE:
    case GGML_OP_ARGSORT:
    case GGML_OP_SIN:
    case GGML_OP_DSV4_HC_POST:
        return true;
    case GGML_OP_ADD:
    case GGML_OP_MUL:
        return last->op != GGML_OP_ADD;
    case GGML_OP_SCALE:
        return last->op == GGML_OP_RMS_NORM || last->op == GGML_OP_UNARY;
    case GGML_OP_UNARY:
        return last->op == GGML_OP_SCALE;
    default:
        return false;
    }
}

bool stock_depends_on_width(Tensor node) {
    const int64_t tokens = is_product(node)                      ? tokens_of(node)
                           : node->op == GGML_OP_FLASH_ATTN_EXT  ? node->ne[2] * node->ne[3]
                           : node->op == GGML_OP_GATED_DELTA_NET ? node->src[0]->ne[2] * node->src[0]->ne[3]
                           : node->op == GGML_OP_SSM_SCAN        ? node->src[1]->ne[2] * node->src[1]->ne[3]
                                                                 : 0;
    return tokens > 0 && !batched::is_wide(tokens);
}

bool stock_has_top_k(int experts) {
    return (experts & (experts - 1)) == 0 || experts == 288 || experts == 384;
}

// It splits rows unless its tiles fill nine tenths of their waves. Nine waves do. It has a tile for 128 rows of each
// expert, and more for the pairs, of which a tile takes fewer than twice an expert's share.
bool stock_sums_rows_whole(const FfnPlan & ffn, const Device & device) {
    const int pairs = ffn.tokens * ffn.given.slots, experts = ffn.given.experts;
    const int columns = experts + pairs / std::clamp(2 * ceil_div(pairs, experts), 8, 128);
    return columns * ceil_div(std::min(ffn.routed[0].rows, ffn.routed[2].rows), 128) >= 9 * device.sm_count;
}

SplittingKey splitting_key(const AttentionPlan & plan) {
    return {plan.head_size, plan.heads,     plan.kv_heads,        plan.cells,
            plan.queries,   plan.sequences, plan.rows != nullptr, plan.sinks != nullptr,
            plan.k.type,    plan.v.type,    plan.cap != 0};
}

std::optional<Splitting> read_splitting(const StockLaunch & launch, const AttentionPlan & plan) {
    if (launch.threads_x != 32 || launch.threads_y != 4) {
        return Splitting{};
    }
    // The vector kernel's template arguments are the head size, the queries, and the types that it reads K and V as.
    if (const char * vector = std::strstr(launch.name, "flash_attn_ext_vec")) {
        int k, v;
        if (std::sscanf(vector, "flash_attn_ext_vecILi%*dELi%*dEL9ggml_type%dELS0_%dE", &k, &v) != 2) {
            return {};
        }
        const auto form = k != v                ? Splitting::none
                          : k == GGML_TYPE_F16  ? Splitting::vector
                          : k == GGML_TYPE_BF16 ? Splitting::vector_bf16
                                                : Splitting::vector_quants;
        return Splitting{form, form ? launch.blocks_y : 0};
    }
    const char * mma = std::strstr(launch.name, "flash_attn_ext_f16");
    if (!mma) {
        return Splitting{};
    }
    // The MMA kernel's template arguments start with two head sizes, then the queries and the heads in a tile.
    int queries, heads;
    if (std::sscanf(mma, "flash_attn_ext_f16ILi%*dELi%*dELi%dELi%dE", &queries, &heads) != 2) {
        return {};
    }
    // It holds a tile of K and one of V at once, and a little more; or half of one, if the heads are the widest.
    const auto has_tiles_of = [&](int cells) {
        const size_t halves = launch.shared_bytes / (cells * plan.head_size);
        return heads > 1 && (plan.head_size > 256 ? halves == 1 : halves / 2 == 2);
    };
    if (plan.queries == 1 && queries * heads == Splitting::kMmaHeads &&
        has_tiles_of(Splitting::mma_tile_cells(plan.head_size)) && launch.blocks_x % plan.head_groups() == 0) {
        return Splitting{Splitting::mma_f16, launch.blocks_x / plan.head_groups()};
    }
    if (queries * heads == Splitting::kTileRows && has_tiles_of(Splitting::kRowTileCells)) {
        return Splitting{Splitting::mma_rows, launch.blocks_x, heads};
    }
    return Splitting{};
}

} // namespace flashrt
