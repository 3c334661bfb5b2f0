#include "match/stock_rules.h"

#include "ggml-impl.h"

namespace flashrt {

constexpr int kMostRoutedVectorTokens = 8;

// The product that `t` is the scaled and biased value of, and how many such steps lie between them.
static std::pair<Tensor, int> product_behind(Tensor t) {
    int steps = 0;
    for (; t && (t->op == GGML_OP_MUL || t->op == GGML_OP_ADD || t->op == GGML_OP_ADD_ID); t = t->src[0]) {
        ++steps;
    }
    return {t && is_product(t) ? t : nullptr, steps};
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
    const auto [gate, gate_steps] = product_behind(glu ? glu->src[0] : nullptr);
    const auto [up, up_steps] = product_behind(glu ? glu->src[1] : nullptr);
    const bool twins =
        gate && up && gate_steps == up_steps && gate->src[1] == up->src[1] && gate->src[0]->type == up->src[0]->type;
    return twins && walk.stock_fuses(site.first, {glu}) ? walk.last() : site.first;
}

} // namespace flashrt
