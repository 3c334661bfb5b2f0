#include <utility>

#include "kernels/attention/cache.h"
#include "lower/families.h"

namespace flashrt {
namespace {

template <typename Products>
void lower_part(Lowering & to, const Products & plan) {
    to.is_lone(plan.tokens) ? one_token::lower(to, plan) : batched::lower(to, plan);
}

void lower_part(Lowering & to, const FfnPlan & plan) {
    to.level == Level::exact && plan.tokens > 1 ? exact::lower(to, plan) : lower_part<FfnPlan>(to, plan);
    if (plan.aside.zeroed) {
        to.add(ZeroArgs{plan.aside.zeroed, plan.aside.from.run * sizeof(float)});
    }
    if (plan.aside.out) {
        RowsPlan gather{plan.aside.values, 0, plan.aside.out};
        gather.add({RowStep::load, plan.aside.from});
        lower_rows(to, gather);
    }
}

void lower_part(Lowering & to, const HeadsPlan & plan) {
    to.add(ExactHeadsArgs{{plan}});
}

void lower_part(Lowering & to, const AttentionPlan & plan) {
    attention::lower(to, plan);
}

void lower_part(Lowering & to, const RecurrentPlan & plan) {
    recurrent::lower(to, plan);
}

void lower_part(Lowering & to, const RowsPlan & plan) {
    lower_rows(to, plan);
}

} // namespace

Projections projections_of(Lowering & to, const NormedPlan & plan, HeadsPlan & heads) {
    Projections products{plan.tokens, plan.x, plan.norm, plan.normed, plan.constant, plan.overwrites_input};
    for (int i = 0; i < 3; ++i) {
        products.matrices[i] = plan.matrices[i];
        products.outs[i] = !plan.has_heads    ? static_cast<float *>(plan.heads.ops[i].out)
                           : plan.products[i] ? plan.products[i]
                                              : to.scratch.take<float>(size_t(plan.tokens) * plan.matrices[i].rows);
    }
    products.shift = plan.shift;
    heads = plan.heads;
    for (int i = 0; i < 3; ++i) {
        heads.in[i] = products.outs[plan.sources[i]];
    }
    return products;
}

// An output that other blocks still read goes through scratch.
void lower_rows(Lowering & to, const RowsPlan & plan) {
    if (!to.try_add(ProgramArgs{plan})) {
        ProgramArgs first{plan}, copy{{plan.values, 0, plan.out}};
        first.out = to.scratch.take<float>(plan.values);
        first.overwrites_operand = false;
        copy.add({RowStep::load, plan.whole(first.out)});
        to.add(first);
        to.add(copy);
    }
}

Lowering lower(const Plan & plan, Level level, const Device & device, Carver scratch, bool traced) {
    Lowering to{device, level, scratch, traced};
    lower_next(to, plan, level);
    return to;
}

void lower_next(Lowering & to, const Plan & plan, Level level) {
    to.previous_window = std::exchange(to.this_window, to.steps.size());
    to.level = level;
    to.staged_early = to.in_order = false;
    std::visit([&](const auto & part) { lower_part(to, part); }, plan);
    to.trace.in_order = to.in_order;
}

const char * product_refusal(const Weights & weights, int tokens, Level level, const Device & device) {
    const formats::Geometry format = formats::geometry(weights.format);
    if (weights.width % kBlockValues && !batched::is_read_in_order(weights, tokens, level, device)) {
        return batched::kOddWidth;
    }
    if (weights.fp8) {
        return fp8::can_copy(weights.format) ? nullptr : "FP8 takes NVFP4, F16 and BF16 weights";
    }
    if (!format.chunk_bytes) {
        return "no kernel reads the weights' format";
    }
    if (level == Level::exact ? tokens > 1 && weights.format != exact::MatmulArgs::kFormat : !format.decodes) {
        return "no kernel reads the weights' format in a batch";
    }
    return nullptr;
}

const char * cache_refusal(const AttentionPlan & plan, const Device & device) {
    return attention::cache_refusal(plan, device);
}

bool stores_to(CacheType type) {
    return is_cache_type(type);
}

} // namespace flashrt
