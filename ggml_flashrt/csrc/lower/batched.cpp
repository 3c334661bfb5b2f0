#include "kernels/matmul/fp8.h"
#include "lower/lower.h"

namespace flashrt::batched {

static Bf16 * take_staged(Carver & carver, size_t rows, int width) {
    return carver.take<Bf16>(rows * staged_width(width));
}

// F32 rows that only the host reference reads.
static float * take_traced(const Launch & launch, Carver & carver, size_t rows, int width) {
    return launch.trace ? carver.take<float>(rows * width) : nullptr;
}

Routing take_routing(Carver & carver, const GivenIds & given, int tokens) {
    Routing routing;
    Groups & groups = routing.groups;
    if (given.ids) {
        groups = {given.experts, given.slots, tokens * given.slots};
        groups.size = is_wide(tokens) ? kWideGroup : group_size(groups.pairs, groups.experts);
        groups.counts = carver.take<int32_t>(groups.experts + 1);
        groups.heads = carver.take<Groups::Head>(groups.most());
        groups.members = carver.take<int32_t>(size_t(groups.experts) * groups.pairs);
        routing.given_ids = given.ids;
        routing.given_stride = given.stride;
        routing.ids = carver.take<int32_t>(groups.pairs);
        routing.weights = carver.take<float>(groups.pairs);
    }
    return routing;
}

// Points an FP8 product at its weights' copies. Those that are not kept get room, and `multiply` fills it.
static void take_copies(Carver & carver, Product & product) {
    for (int side = 0; side < 2; ++side) {
        if (const Matrix & matrix = side ? product.up : product.matrix; matrix.fp8) {
            product.fp8_copies[side] =
                matrix.fp8->copy ? matrix.fp8->copy : carver.take<uint8_t>(fp8::copy_bytes(matrix));
        }
    }
}

static void multiply(const Queue & queue, const MatmulArgs & args) {
    for (const Product & product : args.products) {
        for (int side = 0; side < 2; ++side) {
            if (const Matrix & matrix = side ? product.up : product.matrix; matrix.fp8 && !matrix.fp8->copy) {
                fp8::make_copy(queue, matrix, const_cast<uint8_t *>(product.fp8_copies[side]));
            }
        }
    }
    (args.products[0].matrix.fp8 ? fp8::matmul : is_wide(args.tokens) ? wide_matmul : matmul)(queue, args);
}

static void stage_for(const Queue & queue, StageArgs in, const Matrix & matrix, int tokens) {
    in.wide = is_wide(tokens);
    in.fp8 = matrix.fp8_input();
    stage(queue, in);
}

static void record(const Launch & launch, const Trace & trace) {
    if (launch.trace) {
        *launch.trace = trace;
    }
}

bool run(const Launch & launch, const ProjectionPlan & plan) {
    const int slots = plan.given.slots;
    StageArgs in{plan.x, plan.matrix.width, plan.tokens * (plan.row_per_slot ? slots : 1)};
    Product product{plan.matrix, {}, nullptr, !plan.given.ids ? 0 : plan.row_per_slot ? 1 : slots, plan.merge};
    if (!launch.allocate([&](Carver & carver) {
            product.in = in.staged = take_staged(carver, in.rows, in.width);
            in.routing = take_routing(carver, plan.given, plan.tokens);
            take_copies(carver, product);
        })) {
        return false;
    }
    if (plan.given.ids) {
        clear_groups(launch.queue, in.routing.groups);
    }
    stage_for(launch.queue, in, plan.matrix, plan.tokens);
    multiply(launch.queue, {{product}, plan.tokens, in.routing.groups, plan.constant});
    record(launch, {{nullptr, in.staged}, {}, nullptr, in.routing.ids});
    return true;
}

bool run(const Launch & launch, const NormedPlan & plan) {
    StageArgs in{plan.x, plan.matrices[0].width, plan.tokens, plan.norm, nullptr, nullptr, {}, plan.constant};
    MatmulArgs products{{}, plan.tokens, {}, plan.constant};
    HeadsArgs heads = plan.heads;
    if (!launch.allocate([&](Carver & carver) {
            in.staged = take_staged(carver, in.rows, in.width);
            in.normed = plan.normed ? plan.normed : take_traced(launch, carver, in.rows, in.width);
            for (int i = 0; i < 3; ++i) {
                float * out = plan.has_heads ? carver.take<float>(size_t(plan.tokens) * plan.matrices[i].rows)
                                             : static_cast<float *>(heads.ops[i].out);
                products.products[i] = {plan.matrices[i], {}, in.staged, 0, {out}};
                take_copies(carver, products.products[i]);
                heads.in[i] = out;
            }
        })) {
        return false;
    }
    stage_for(launch.queue, in, plan.matrices[0], plan.tokens);
    multiply(launch.queue, products);
    if (plan.has_heads) {
        finish_heads(launch.queue, heads);
    }
    record(launch, {{in.normed, in.staged}, {heads.in[0], heads.in[1], heads.in[2]}});
    return true;
}

bool run(const Launch & launch, const FfnPlan & plan) {
    const int slots = plan.gating.slots, tokens = plan.tokens, pairs = tokens * slots;
    StageArgs in{plan.x,       (slots ? plan.routed : plan.dense)[0].width, tokens, plan.norm, nullptr, nullptr, {},
                 plan.constant};
    Product dense_up{plan.dense[0], plan.dense[1]}, routed_up{plan.routed[0], plan.routed[1], nullptr, slots};
    Product dense_down{plan.dense[2], {}, nullptr, 0, plan.merge}, routed_down{plan.routed[2], {}, nullptr, 1};

    float * logits = nullptr;
    if (!launch.allocate([&](Carver & carver) {
            dense_up.in = routed_up.in = in.staged = take_staged(carver, tokens, in.width);
            in.normed = plan.norm.weight ? take_traced(launch, carver, tokens, in.width) : nullptr;
            in.routing = take_routing(carver, plan.given, tokens);
            logits = plan.router.data ? carver.take<float>(size_t(tokens) * plan.gating.experts) : nullptr;
            if (plan.dense[0].data) {
                dense_down.in = dense_up.staged = take_staged(carver, tokens, plan.dense[0].rows);
                dense_up.merge.out = take_traced(launch, carver, tokens, plan.dense[0].rows);
                dense_up.staged_fp8 = plan.dense[2].fp8_input();
                take_copies(carver, dense_up);
                take_copies(carver, dense_down);
            }
            if (slots) {
                routed_down.in = routed_up.staged = take_staged(carver, pairs, plan.routed[0].rows);
                routed_up.merge.out = take_traced(launch, carver, pairs, plan.routed[0].rows);
                routed_down.merge.out = carver.take<float>(size_t(pairs) * plan.routed[2].rows);
                dense_down.merge = {plan.dense[2].data ? carver.take<float>(size_t(tokens) * plan.dense[2].rows)
                                                       : nullptr};
            }
        })) {
        return false;
    }
    Routing & routing = in.routing;
    routing.gating = plan.gating;
    routing.logits = logits;
    routing.given_weights = plan.given_weights;
    if (logits) {
        router_logits(launch.queue,
                      {plan.x, in.width, tokens, plan.norm, plan.router, routing.groups, logits, plan.constant});
    } else if (slots) {
        clear_groups(launch.queue, routing.groups);
    }
    stage_for(launch.queue, in, plan.dense[0], tokens);
    multiply(launch.queue, {{dense_up, routed_up}, tokens, routing.groups, plan.constant});
    multiply(launch.queue, {{dense_down, routed_down}, tokens, routing.groups, plan.constant, true});
    if (slots) {
        combine(launch.queue, {routed_down.merge.out, routing.weights, dense_down.merge.out, plan.routed[2].rows,
                               tokens, slots, plan.merge});
    }
    record(launch, {{in.normed, in.staged},
                    {},
                    logits,
                    routing.ids,
                    routing.weights,
                    {dense_up.merge.out, dense_up.staged},
                    {routed_up.merge.out, routed_up.staged},
                    slots ? dense_down.merge.out : nullptr,
                    routed_down.merge.out});
    return true;
}

bool run(const Launch & launch, const AttentionArgs & plan) {
    if (plan.splitting.form == Splitting::mma_rows) {
        attend_exactly(launch.queue, plan);
        return true;
    }
    AttentionArgs args = plan;
    if (!launch.allocate([&](Carver & carver) {
            if (args.queries == 1) {
                args.partial_out = carver.take<float>(args.partials() * args.head_size);
                args.partial_stats = carver.take<float>(args.partials() * 2);
            } else {
                args.tile_lists = carver.take<uint16_t>(size_t(args.sequences) * args.runs() * (args.tiles() + 1));
            }
        })) {
        return false;
    }
    (args.queries == 1 ? attend : attend_prefill)(launch.queue, args);
    return true;
}

} // namespace flashrt::batched
