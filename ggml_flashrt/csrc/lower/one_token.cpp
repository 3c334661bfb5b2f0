#include "kernels/matvec/matvec.h"
#include "lower/lower.h"

namespace flashrt::one_token {

// Quantizes `input` in a kernel of its own, and points it at the result.
static void quantize_first(const Queue & queue, Input & input, float * normed, Q8Block * quantized, bool constant) {
    quantize(queue, {input, normed, quantized, constant});
    input = {nullptr, input.width, {}, quantized};
}

bool run(const Launch & launch, const ProjectionPlan & plan) {
    MatvecArgs args{{plan.x, plan.matrix.width},
                    {plan.matrix},
                    {plan.merge},
                    plan.given.ids,
                    plan.given.slots,
                    plan.row_per_slot ? plan.matrix.width : 0,
                    plan.constant};
    if (plan.overwrites_input) {
        Q8Block * quantized;
        if (!launch.allocate([&](Carver & carver) { quantized = carver.take<Q8Block>(plan.matrix.blocks()); })) {
            return false;
        }
        quantize_first(launch.queue, args.input, nullptr, quantized, true);
    }
    matvec(launch.queue, args);
    return true;
}

static void attend(const Queue & queue, const LoneQueryArgs & args) {
    (args.splitting.form == Splitting::vector ? attend_by_vectors : attend_by_mmas)(queue, args);
}

bool run(const Launch & launch, const AttentionArgs & plan) {
    LoneQueryArgs args{plan};
    args.unfinished.ops[0].head_size = plan.head_size;
    if (!launch.allocate([&](Carver & carver) { args.parts = carver.take<float>(args.all_part_floats()); })) {
        return false;
    }
    attend(launch.queue, args);
    return true;
}

bool run(const Launch & launch, const NormedPlan & plan, std::optional<JoinedHeads> joined) {
    MatvecArgs args{{plan.x, plan.matrices[0].width, plan.norm}};
    HeadsArgs heads = plan.heads;
    Q8Block * quantized;
    args.constant = plan.constant;
    if (!launch.allocate([&](Carver & carver) {
            quantized = carver.take<Q8Block>(plan.matrices[0].blocks());
            for (int i = 0; i < 3; ++i) {
                args.matrices[i] = plan.matrices[i];
                heads.in[i] = args.merges[i].out =
                    plan.has_heads ? carver.take<float>(plan.matrices[i].rows) : static_cast<float *>(heads.ops[i].out);
            }
            if (joined) {
                joined->attention.parts = carver.take<float>(joined->attention.all_part_floats());
            }
        })) {
        return false;
    }
    // What goes straight into the graph's memory may land on the input, which other blocks still read.
    if (plan.normed || !plan.has_heads) {
        quantize_first(launch.queue, args.input, plan.normed, quantized, plan.constant);
    }
    matvec(launch.queue, args);
    if (joined) {
        for (int role = 0; role < 3; ++role) {
            joined->attention.unfinished.in[role] = heads.in[joined->lanes[role]];
        }
        attend(launch.queue, joined->attention);
    } else if (plan.has_heads) {
        exact::finish_heads(launch.queue, heads);
    }
    return true;
}

static bool run_dense(const Launch & launch, const FfnPlan & plan) {
    float * hidden;
    if (!launch.allocate([&](Carver & carver) { hidden = carver.take<float>(plan.dense[0].rows); })) {
        return false;
    }
    MatvecArgs up{{plan.x, plan.dense[0].width, plan.norm}, {plan.dense[0], plan.dense[1]}, {{hidden}}};
    MatvecArgs down{{hidden, plan.dense[2].width}, {plan.dense[2]}, {plan.merge}};
    up.constant = down.constant = plan.constant;
    up.gated = true;
    matvec(launch.queue, up);
    matvec(launch.queue, down);
    return true;
}

static bool run_experts(const Launch & launch, const FfnPlan & plan) {
    const int slots = plan.gating.slots, width = plan.routed[0].width;
    RouterArgs router{{plan.x, width, plan.norm}, plan.router, plan.gating.experts, nullptr, nullptr, plan.constant};
    MoeGluArgs up{{plan.x, width},
                  {plan.dense[0], plan.dense[1]},
                  {plan.routed[0], plan.routed[1]},
                  plan.routed[2].scale,
                  plan.gating,
                  nullptr,
                  plan.given.ids,
                  plan.given_weights};
    up.constant = plan.constant;
    if (!launch.allocate([&](Carver & carver) {
            router.logits = carver.take<float>(plan.gating.experts);
            router.quantized = carver.take<Q8Block>(width / kBlockValues);
            up.route = carver.take<Route>(1);
            up.hidden = carver.take<float>(plan.dense[0].rows + slots * plan.routed[0].rows);
        })) {
        return false;
    }
    if (plan.router.data) {
        route(launch.queue, router);
        up.input.quantized = router.quantized;
        up.logits = router.logits;
    }
    moe_glu(launch.queue, up);
    moe_down(launch.queue,
             {up.hidden, up.route, slots, plan.routed[2], plan.dense[2], plan.rescale, plan.merge, plan.constant});
    return true;
}

bool run(const Launch & launch, const FfnPlan & plan) {
    return plan.gating.slots ? run_experts(launch, plan) : run_dense(launch, plan);
}

} // namespace flashrt::one_token
