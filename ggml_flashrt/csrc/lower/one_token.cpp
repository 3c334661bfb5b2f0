#include "lower/families.h"

namespace flashrt::one_token {

// Where an output may land on the input, which other blocks still read, a kernel of its own reads the input first.
static void add_matvec(Lowering & to, MatvecArgs args, bool overwrites_input) {
    if (overwrites_input) {
        char * prepared = to.scratch.take<char>(args.input.layout.bytes);
        to.add(PrepareArgs{args.input, prepared, args.constant || !args.input.norm.weight});
        args.input.prepared = prepared;
    }
    const Part * parts = args.share.parts;
    const Merge * merges = args.merges;
    const tiles::MatvecArgs small{args.input,
                                  {parts[0].weights, parts[1].weights, parts[2].weights},
                                  {merges[0], merges[1], merges[2]},
                                  args.constant};
    if (args.ids || args.share.count > 3 || !to.try_add(small)) {
        to.add(args);
    }
}

void lower(Lowering & to, const ProjectionPlan & plan) {
    MatvecArgs args{{plan.x, plan.matrix.width},
                    {},
                    {plan.merge},
                    plan.given.ids,
                    plan.given.slots,
                    plan.row_per_slot ? plan.matrix.width : 0,
                    plan.constant};
    args.add(plan.matrix);
    add_matvec(to, args, plan.overwrites_input);
}

void project(Lowering & to, const Projections & products) {
    MatvecArgs args{{products.x, products.matrices[0].width, products.norm, products.normed}};
    args.constant = products.constant;
    for (int i = 0; i < kMostParts; ++i) {
        args.merges[args.share.count].out = products.outs[i];
        args.add(products.matrices[i]);
    }
    add_matvec(to, args, products.overwrites_input);
}

void lower(Lowering & to, const NormedPlan & plan) {
    HeadsPlan heads;
    project(to, projections_of(to, plan, heads));
    if (const auto & joined = plan.joined) {
        attention::LoneQueryArgs lone{joined->attention, joined->heads, {joined->first_rows[0], joined->first_rows[1]}};
        for (int role = 0; role < 3; ++role) {
            lone.unfinished.in[role] = heads.in[joined->lanes[role]];
        }
        attention::lower_lone_query(to, lone);
    } else if (plan.has_heads) {
        to.add(ExactHeadsArgs{{heads}});
    }
}

static void lower_dense(Lowering & to, const FfnPlan & plan, GluArgs up) {
    up.hidden = plan.dense[2].data ? up.hidden : plan.merge.out;
    if (!to.try_add(tiles::MatvecArgs{
            up.input, {plan.dense[0], plan.dense[1]}, {{up.hidden}}, plan.constant, plan.activation})) {
        to.add(up);
    }
    if (plan.dense[2].data) {
        MatvecArgs down{{up.hidden, plan.dense[2].width}, {}, {plan.merge}};
        down.constant = plan.constant;
        down.add(plan.dense[2]);
        add_matvec(to, down, false);
    }
}

static void lower_routed(Lowering & to, const FfnPlan & plan, GluArgs up) {
    const int slots = plan.gating.slots;
    const auto &dense = plan.dense, &routed = plan.routed;
    if (plan.router.weights.data) {
        RouterArgs router{up.input, plan.router, nullptr, to.scratch.take<char>(up.input.layout.bytes), plan.constant};
        up.route.logits = router.logits = to.scratch.take<float>(router.rows());
        up.input.prepared = router.prepared;
        to.add(router);
    }
    tiles::Slot * chosen = to.scratch.take<tiles::Slot>(slots + 1);
    if (to.try_add(
            tiles::GluArgs{up.input,
                           {dense[0], dense[1]},
                           {routed[0], routed[1]},
                           plan.activation,
                           up.route,
                           {dense[2].scale, routed[2].scale},
                           chosen,
                           up.hidden,
                           plan.constant},
            tiles::DownArgs{up.hidden, chosen, slots, dense[2], routed[2], plan.rescale, plan.merge, plan.constant})) {
        return;
    }
    RouteSource route = up.route;
    if (!plan.router.weights.data) {
        route.ids = up.kept_ids = to.scratch.take<int32_t>(slots);
        route.weights = up.kept_weights = to.scratch.take<float>(slots);
    }
    to.add(up);
    to.add(DownArgs{up.hidden, dense[2], routed[2], route, plan.rescale, plan.merge});
}

void lower(Lowering & to, const FfnPlan & plan) {
    const int slots = plan.gating.slots;
    GluArgs up{{plan.x, (slots ? plan.routed : plan.dense)[0].width, plan.norm, plan.normed}, {}, plan.activation};
    up.route = {plan.gating, nullptr, plan.router.shared_gate != nullptr, plan.given.ids, plan.given_weights};
    up.hidden = to.scratch.take<float>(plan.dense[0].rows + slots * plan.routed[0].rows);
    up.constant = plan.constant;
    for (const Weights * weights : {plan.dense, plan.dense + 1, plan.routed, plan.routed + 1}) {
        if (weights->data) {
            up.share.add(*weights, weights == plan.routed || weights == plan.routed + 1 ? slots : 0,
                         up.input.layout.place(*weights));
        }
    }
    slots ? lower_routed(to, plan, up) : lower_dense(to, plan, up);
}

} // namespace flashrt::one_token
