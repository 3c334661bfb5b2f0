#include <algorithm>
#include <utility>

#include "lower/families.h"

namespace flashrt::batched {

static Bf16 * take_staged(Lowering & to, size_t rows, int width) {
    return to.scratch.take<Bf16>(rows * staged_width(width));
}

// F32 rows that only the host reference reads.
static float * take_traced(Lowering & to, size_t rows, int width) {
    return to.traced ? to.scratch.take<float>(rows * width) : nullptr;
}

static bool is_tiled(const Device & device, int tokens) {
    return is_wide(tokens) && !device.wgmma && device.mma_prefill;
}

Routing take_routing(Lowering & to, const GivenIds & given, int tokens) {
    Carver & scratch = to.scratch;
    Routing routing;
    Groups & groups = routing.groups;
    if (given.ids) {
        groups = {given.experts, given.slots, tokens * given.slots};
        groups.size = is_tiled(to.device, tokens) ? tiled_group_size(groups.pairs, groups.experts)
                      : is_wide(tokens)           ? kWideGroup
                                                  : narrow_group_size(groups.pairs, groups.experts);
        groups.counts = scratch.take<int32_t>(groups.experts + 1);
        groups.heads = scratch.take<Groups::Head>(groups.most());
        groups.members = scratch.take<int32_t>(size_t(groups.experts) * groups.pairs);
        routing.given_ids = given.ids;
        routing.given_stride = given.stride;
        routing.ids = scratch.take<int32_t>(groups.pairs);
        routing.weights = scratch.take<float>(groups.pairs);
    }
    return routing;
}

void clear_groups(Lowering & to, const Groups & groups) {
    if (groups.slots > 32) {
        to.refuse("a token has more than 32 experts");
    }
    to.add(ZeroArgs{groups.counts, (groups.experts + 1) * sizeof(int32_t)});
}

// Points FP8 products at their weights' copies. Those that are not kept are made in scratch.
static void multiply_in_fp8(Lowering & to, MatmulArgs args) {
    for (Product & product : args.products) {
        for (int side = 0; side < 2; ++side) {
            if (const Weights & matrix = side ? product.up : product.matrix; matrix.fp8) {
                const auto make = [&] {
                    args.constant = false;
                    uint8_t * copy = to.scratch.take<uint8_t>(fp8::copy_bytes(matrix));
                    return to.add(fp8::CopyArgs{matrix, matrix.fp8->weight_inverse, copy}).copy;
                };
                product.fp8_copies[side] = matrix.fp8->copy ? matrix.fp8->copy : make();
            }
        }
    }
    if (!to.try_add(SlimArgs{args})) {
        to.add(fp8::MatmulArgs{{args}});
    }
}

// One launch for each format.
static void multiply(Lowering & to, MatmulArgs all) {
    if (to.in_order) {
        return multiply_in_order(to, all);
    }
    for (const Product & product : all.products) {
        if (product.matrix.data &&
            (product.matrix.width % kBlockValues || product.activation.kind == Activation::gelu)) {
            to.refuse(product.matrix.width % kBlockValues ? kOddWidth : "a GELU with no gate needs BF16 weights");
        }
    }
    if (all.products[0].matrix.fp8) {
        return multiply_in_fp8(to, all);
    }
    for (const Product & first : all.products) {
        const Format format = first.matrix.format;
        MatmulArgs args{{}, all.tokens, {}, all.constant, all.follows_matmul, all.beside_matmul};
        int count = 0;
        for (Product & product : all.products) {
            if (product.matrix.data && product.matrix.format == format) {
                if (product.up.data && product.up.format != format) {
                    to.refuse("gate and up have different formats");
                }
                if (format == GGML_TYPE_BF16 && all.tokens > to.device.tuning.most_bf16_tokens && !all.groups.experts &&
                    to.level != Level::invariant) {
                    to.refuse("cuBLAS is quicker with BF16 weights");
                }
                args.groups = product.pairs_per_row ? all.groups : args.groups;
                args.products[count++] = std::exchange(product, {});
            }
        }
        if (count) {
            if (is_tiled(to.device, all.tokens)) {
                to.add(TiledArgs{args});
            } else {
                is_wide(all.tokens) ? void(to.add(WideArgs{{args}})) : void(to.add(NarrowArgs{args}));
            }
            all.follows_matmul = all.beside_matmul = true;
        }
    }
}

// `dense` are all of the window's dense matrices.
template <size_t kCount>
static void stage_for(Lowering & to, Staging in, const Weights (&dense)[kCount], int tokens) {
    in.wide = is_wide(tokens);
    in.fp8 = dense[0].fp8_input();
    in.in_order = to.in_order =
        !in.routing.groups.pairs && std::all_of(dense, dense + kCount, [&](const Weights & matrix) {
            return !matrix.data || is_read_in_order(matrix, tokens, to.level, to.device);
        });
    stage(to, in);
}

void lower(Lowering & to, const ProjectionPlan & plan) {
    const int slots = plan.given.slots;
    StageArgs in{plan.x, plan.matrix.width, plan.tokens * (plan.row_per_slot ? slots : 1)};
    in.staged = take_staged(to, in.rows, in.width);
    in.routing = take_routing(to, plan.given, plan.tokens);
    const Product product{plan.matrix, {}, in.staged, !plan.given.ids ? 0 : plan.row_per_slot ? 1 : slots, plan.merge};
    if (plan.given.ids) {
        clear_groups(to, in.routing.groups);
    }
    stage_for(to, {in}, {plan.matrix}, plan.tokens);
    multiply(to, {{product}, plan.tokens, in.routing.groups, plan.constant});
    to.trace = {{nullptr, in.staged}, {}, nullptr, in.routing.ids};
}

void project(Lowering & to, const Projections & products, const std::vector<LogitsArgs> & aside) {
    const int tokens = products.tokens;
    StageArgs in{products.x, products.matrices[0].width, tokens, products.norm, nullptr, nullptr,
                 {},         products.constant};
    in.staged = take_staged(to, tokens, in.width);
    in.normed = products.normed ? products.normed : take_traced(to, tokens, in.width);
    const bool beside = !aside.empty() && !is_wide(tokens);
    const auto add_aside = [&](bool now) {
        for (size_t i = 0; now && i < aside.size(); ++i) {
            to.add(aside[i]);
        }
    };
    add_aside(!beside);
    stage_for(to, {in, products.shift}, products.matrices, tokens);
    add_aside(beside);
    std::vector<Product> all;
    for (size_t i = 0; i < std::size(products.matrices); ++i) {
        if (products.matrices[i].data) {
            all.push_back({products.matrices[i], {}, in.staged, 0, {products.outs[i]}});
        }
        to.trace.products[i] = products.outs[i];
    }
    // Of four products, the first has a launch of its own, being the likeliest to have another format.
    const bool apart = all.size() > 3;
    MatmulArgs args{{}, tokens, {}, products.constant, apart || beside, apart || beside};
    if (apart) {
        multiply(to, {{all[0]}, tokens, {}, products.constant, beside, beside});
    }
    std::copy(all.begin() + apart, all.end(), args.products);
    multiply(to, args);
    to.trace.input = {in.normed, in.staged};
}

void lower(Lowering & to, const NormedPlan & plan) {
    HeadsPlan heads;
    project(to, projections_of(to, plan, heads));
    if (plan.has_heads) {
        heads.is_plain(BatchedHeadsArgs::kWidest) ? void(to.add(BatchedHeadsArgs{{heads}}))
                                                  : void(to.add(ExactHeadsArgs{{heads}}));
    }
}

// The two matmuls of a dense FFN, or of the routed experts.
struct Pass {
    Product up, down;

    Pass(Lowering & to, const Weights (&matrices)[3], const FfnPlan & plan, const Bf16 * in, int slots)
        : up{matrices[0], matrices[1], in, slots, {}, plan.activation}, down{matrices[2], {}, nullptr, slots != 0} {
        const size_t rows = size_t(plan.tokens) * std::max(slots, 1);
        if (matrices[0].data && !matrices[2].data) {
            up.merge = plan.merge;
        } else if (matrices[0].data) {
            down.in = up.staged = take_staged(to, rows, matrices[0].rows);
            up.merge.out = take_traced(to, rows, matrices[0].rows);
            up.staged_fp8 = matrices[2].fp8_input();
            down.merge = plan.gating.slots ? Merge{to.scratch.take<float>(rows * matrices[2].rows)} : plan.merge;
        }
    }
};

void lower(Lowering & to, const FfnPlan & plan) {
    const int slots = plan.gating.slots, tokens = plan.tokens;
    StageArgs in{plan.x,       (slots ? plan.routed : plan.dense)[0].width, tokens, plan.norm, plan.normed, nullptr, {},
                 plan.constant};
    in.staged = take_staged(to, tokens, in.width);
    if (plan.norm.weight && !in.normed) {
        in.normed = take_traced(to, tokens, in.width);
    }
    Routing & routing = in.routing = take_routing(to, plan.given, tokens);
    routing.gating = plan.gating;
    routing.given_weights = plan.given_weights;
    const Pass dense(to, plan.dense, plan, in.staged, 0), routed(to, plan.routed, plan, in.staged, slots);

    float * shared_logits = plan.router.shared_gate ? to.scratch.take<float>(tokens) : nullptr;
    if (plan.router.weights.data) {
        float * logits = to.scratch.take<float>(size_t(tokens) * plan.gating.experts);
        routing.logits = logits;
        to.add(
            LogitsArgs{plan.x, tokens, plan.norm, plan.router, routing.groups, logits, shared_logits, plan.constant});
    } else if (slots) {
        clear_groups(to, routing.groups);
    }
    stage_for(to, {in, plan.shift}, plan.dense, tokens);
    multiply(to, {{dense.up, routed.up}, tokens, routing.groups, plan.constant});
    multiply(to, {{dense.down, routed.down}, tokens, routing.groups, plan.constant, true});
    if (slots) {
        to.add(CombineArgs{routed.down.merge.out, routing.weights, dense.down.merge.out, shared_logits,
                           plan.routed[2].rows, tokens, slots, plan.merge});
    }
    to.trace = {{in.normed, in.staged},
                {},
                routing.logits,
                routing.ids,
                routing.weights,
                shared_logits,
                {dense.up.merge.out, dense.up.staged},
                {routed.up.merge.out, routed.up.staged},
                slots ? dense.down.merge.out : nullptr,
                routed.down.merge.out};
}

} // namespace flashrt::batched
