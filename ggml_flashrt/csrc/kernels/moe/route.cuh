// Every block of a one-token kernel repeats the top-k, which is quicker than one more kernel in the chain.
#pragma once

#include "kernels/matvec/share.cuh"
#include "kernels/moe/ffn.h"
#include "kernels/moe/top_k.cuh"

namespace flashrt::one_token {

// One warp calls this. Without `kWeigh`, a route that comes from logits gets no weights.
template <bool kWeigh>
__device__ __forceinline__ void find_route(const RouteSource & source, Route & route) {
    const int lane = threadIdx.x % 32, slots = source.gating.slots;
    const float shared_logit = kWeigh && source.shared_gate ? __ldcg(source.logits + source.gating.experts) : 0.0f;
    const auto publish = [&](int slot, int expert) {
        if (lane == 0) {
            route.publish(slot, expert);
        }
    };
    Choice choice{};
    if (source.logits && !source.gating.sorts) {
        choice = choose_experts<kWeigh>(source.gating, source.logits, publish);
    } else {
        if (source.logits) {
            choice = sort_experts(source.gating, source.logits);
        } else if (lane < slots) {
            choice = {source.ids[lane], source.weights[lane]};
        }
#pragma unroll 1
        for (int slot = 0; slot < slots; ++slot) {
            publish(slot, __shfl_sync(kAllLanes, choice.expert, slot));
        }
    }
    if (lane < slots) {
        route.weights[lane] = choice.weight;
    }
    if (kWeigh && lane == 0) {
        route.shared_weight = source.shared_gate ? sigmoid(shared_logit) : 1.0f;
    }
}

} // namespace flashrt::one_token
