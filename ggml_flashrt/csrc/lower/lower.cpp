#include "kernels/attention/cache.h"
#include "lower/families.h"

namespace flashrt {
namespace {

template <typename Products>
void lower_part(Lowering & to, const Products & plan) {
    plan.tokens == 1 ? one_token::lower(to, plan) : batched::lower(to, plan);
}

void lower_part(Lowering & to, const FfnPlan & plan) {
    to.level == Level::exact && plan.tokens > 1 ? exact::lower(to, plan) : lower_part<FfnPlan>(to, plan);
}

void lower_part(Lowering & to, const HeadsPlan & plan) {
    to.add(ExactHeadsArgs{{plan}});
}

void lower_part(Lowering & to, const AttentionPlan & plan) {
    attention::lower(to, plan);
}

} // namespace

Lowering lower(const Plan & plan, Level level, const Device & device, Carver scratch, bool traced) {
    Lowering to{device, level, scratch, traced};
    std::visit([&](const auto & part) { lower_part(to, part); }, plan);
    return to;
}

const char * product_refusal(const Weights & weights, int tokens, Level level) {
    const formats::Geometry format = formats::geometry(weights.format);
    if (weights.width % kBlockValues) {
        return "the width is not a multiple of 64";
    }
    if (weights.fp8) {
        return fp8::can_copy(weights.format) ? nullptr : "FP8 takes NVFP4, F16 and BF16 weights";
    }
    if (!format.chunk_bytes) {
        return "no kernel reads the weights' format";
    }
    if (tokens > 1 && (level == Level::exact ? weights.format != exact::MatmulArgs::kFormat : !format.decodes)) {
        return "no kernel reads the weights' format in a batch";
    }
    return nullptr;
}

const char * cache_refusal(const AttentionPlan & plan, const Device & device) {
    return attention::cache_refusal(plan, device);
}

bool stores_to(CacheType type) {
    return with_cache_type(type, [](auto) {});
}

} // namespace flashrt
