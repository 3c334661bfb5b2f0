#include "lower/families.h"

namespace flashrt::exact {

using batched::Bf16;
using batched::Product;

static QuantizeArgs take_rows(Carver & scratch, const float * x, int rows, int width) {
    const size_t values = size_t(rows) * batched::staged_width(width);
    return {x, width, rows, scratch.take<Bf16>(values), scratch.take<float>(values / 32)};
}

void lower(Lowering & to, const FfnPlan & plan) {
    if (plan.activation.kind != Activation::swiglu || plan.routed[0].bias || plan.routed[1].bias ||
        plan.routed[2].bias) {
        return to.refuse("the experts have biases, or another activation than SwiGLU");
    }
    const int tokens = plan.tokens, slots = plan.gating.slots, pairs = tokens * slots;
    Product up{plan.routed[0], plan.routed[1], nullptr, slots, {}, plan.activation},
        down{plan.routed[2], {}, nullptr, 1};
    batched::Routing routing = batched::take_routing(to, plan.given, tokens);
    routing.given_weights = plan.given_weights;
    const QuantizeArgs in = take_rows(to.scratch, plan.x, tokens, up.matrix.width);
    // The GLU's output is quantized before the down projection writes, so the two share their room.
    up.merge.out = down.merge.out = to.scratch.take<float>(size_t(pairs) * std::max(up.matrix.rows, down.matrix.rows));
    QuantizeArgs hidden = take_rows(to.scratch, up.merge.out, pairs, down.matrix.width);
    hidden.factors = plan.rescale.on ? to.scratch.take<float>(pairs) : nullptr;
    hidden.rescale = plan.rescale;

    const auto multiply = [&](Product & product, const QuantizeArgs & rows) {
        to.add(rows);
        product.in = rows.values;
        product.in_scales = rows.scales;
        to.add(MatmulArgs{{{{product}, tokens, routing.groups}}});
    };
    batched::clear_groups(to, routing.groups);
    to.add(batched::StageArgs{nullptr, 0, tokens, {}, nullptr, nullptr, routing});
    multiply(up, in);
    multiply(down, hidden);
    to.add(batched::CombineArgs{down.merge.out, routing.weights, nullptr, nullptr, down.matrix.rows, tokens, slots,
                                plan.merge, hidden.factors});
}

} // namespace flashrt::exact
