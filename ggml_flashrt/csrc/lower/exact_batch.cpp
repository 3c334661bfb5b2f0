#include "kernels/matmul/exact.h"
#include "lower/lower.h"

namespace flashrt::exact {

using batched::Bf16;
using batched::Product;

static QuantizeArgs take_rows(Carver & carver, const float * x, int rows, int width) {
    const size_t values = size_t(rows) * batched::staged_width(width);
    return {x, width, rows, carver.take<Bf16>(values), carver.take<float>(values / 32)};
}

bool run(const Launch & launch, const ExactExpertsPlan & plan) {
    const int tokens = plan.tokens, slots = plan.gating.slots, pairs = tokens * slots;
    Product up{plan.routed[0], plan.routed[1], nullptr, slots}, down{plan.routed[2], {}, nullptr, 1};
    QuantizeArgs in, hidden;
    batched::Routing routing;
    if (!launch.allocate([&](Carver & carver) {
            routing = batched::take_routing(carver, plan.given, tokens);
            in = take_rows(carver, plan.x, tokens, up.matrix.width);
            // The GLU's output is quantized before the down projection writes, so the two share their room.
            up.merge.out = down.merge.out =
                carver.take<float>(size_t(pairs) * std::max(up.matrix.rows, down.matrix.rows));
            hidden = take_rows(carver, up.merge.out, pairs, down.matrix.width);
            hidden.factors = plan.rescale.on ? carver.take<float>(pairs) : nullptr;
        })) {
        return false;
    }
    const Queue & queue = launch.queue;
    const auto multiply = [&](Product & product, const QuantizeArgs & rows) {
        quantize(queue, rows);
        product.in = rows.values;
        product.in_scales = rows.scales;
        matmul(queue, {{product}, tokens, routing.groups});
    };
    routing.given_weights = plan.given_weights;
    hidden.rescale = plan.rescale;
    batched::clear_groups(queue, routing.groups);
    batched::stage(queue, {nullptr, 0, tokens, {}, nullptr, nullptr, routing});
    multiply(up, in);
    multiply(down, hidden);
    batched::combine(
        queue, {down.merge.out, routing.weights, nullptr, down.matrix.rows, tokens, slots, plan.merge, hidden.factors});
    return true;
}

bool run(const Launch & launch, const HeadsArgs & plan) {
    finish_heads(launch.queue, plan);
    return true;
}

} // namespace flashrt::exact
