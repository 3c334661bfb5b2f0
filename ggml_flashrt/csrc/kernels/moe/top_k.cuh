// One warp chooses a token's experts and weighs them, as stock's topk_moe kernel does.
#pragma once

#include <cfloat>

#include "kernels/rows/stock_math.cuh"
#include "plan/routing.h"

namespace flashrt {

// Lane s gets slot s.
struct Choice {
    int expert;
    float weight;
};

// An integer that sorts as the float does. Zero is below every key.
__device__ __forceinline__ uint32_t sort_key(float x) {
    const uint32_t bits = __float_as_uint(x + 0.0f);
    return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000u);
}

__device__ __forceinline__ float lowest_if_nan(float x) {
    return isnan(x) ? -FLT_MAX : x;
}

// From each slot's logit.
__device__ __forceinline__ float softmax_of_slots(float logit, int slots) {
    logit = int(threadIdx.x % 32) < slots ? logit : -INFINITY;
    const float power = __expf(logit - lane_max(logit));
    return power * reciprocal(lane_sum(power));
}

// Stock's unfused nodes: a bitonic sort of one logit in each lane, and a softmax over the first.
__device__ __forceinline__ Choice sort_experts(const Gating & gating, const float * logits) {
    const int lane = threadIdx.x % 32;
    Choice mine{lane, lane < gating.experts ? __ldcg(logits + lane) : 0.0f};
#pragma unroll 1
    for (int run = 2; run <= gating.experts; run *= 2) {
#pragma unroll 1
        for (int apart = run / 2; apart; apart /= 2) {
            const Choice other{__shfl_xor_sync(kAllLanes, mine.expert, apart),
                               __shfl_xor_sync(kAllLanes, mine.weight, apart)};
            const bool wants_larger = !(lane & apart) == !(lane & run);
            mine = (wants_larger ? mine.weight < other.weight : mine.weight > other.weight) ? other : mine;
        }
    }
    return {mine.expert, softmax_of_slots(mine.weight, gating.slots)};
}

// The whole warp calls `chosen(slot, expert)` as soon as it knows a slot's expert.
// Without `kWeigh` the weights are left out. `kPlain` promises 32 * kPerLane experts and no bias.
// The logits are read past L1, so that a kernel may do this ahead of its PDL wait.
template <bool kWeigh, int kPerLane, bool kPlain, typename Chosen>
__device__ __forceinline__ Choice choose_experts(const Gating & gating, const float * logits, Chosen chosen) {
    const int lane = threadIdx.x % 32;
    float probabilities[kPerLane];
    uint32_t keys[kPerLane];

#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
        probabilities[i] = kPlain || lane + 32 * i < gating.experts ? __ldcg(logits + lane + 32 * i) : -INFINITY;
    }
    float factor = 1.0f;
    if (gating.score == Gating::sigmoid) {
#pragma unroll
        for (float & p : probabilities) {
            p = sigmoid(p);
        }
    } else if (gating.score == Gating::softmax) {
        float top = -INFINITY;
#pragma unroll
        for (float p : probabilities) {
            top = fmaxf(top, p);
        }
        top = lane_max(top);
        float sum = 0.0f;
#pragma unroll
        for (float & p : probabilities) {
            p = __expf(p - top);
            sum += p;
        }
        factor = reciprocal(lane_sum(sum));
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
        const bool present = kPlain || lane + 32 * i < gating.experts;
        const float p = probabilities[i] = lowest_if_nan(probabilities[i] * factor);
        keys[i] = present ? sort_key(!kPlain && gating.bias ? lowest_if_nan(p + gating.bias[lane + 32 * i]) : p) : 0;
    }

    Choice choice{0, 0.0f};
#pragma unroll 1
    for (int slot = 0; slot < gating.slots; ++slot) {
        uint32_t best = 0, first = kMaxExperts;
#pragma unroll
        for (uint32_t key : keys) {
            best = max(best, key);
        }
        const uint32_t winner = __reduce_max_sync(kAllLanes, best);
#pragma unroll
        for (int i = kPerLane - 1; i >= 0; --i) {
            first = keys[i] == best ? lane + 32 * i : first;
        }
        const int expert = __reduce_min_sync(kAllLanes, best == winner ? first : kMaxExperts);
        chosen(slot, expert);
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
            keys[i] = expert == lane + 32 * i ? 0x007fffff : keys[i]; // the key of minus infinity
        }
        choice.expert = lane == slot ? expert : choice.expert;
    }

    if constexpr (!kWeigh) {
        return choice;
    }

    float sum = 0.0f; // stock adds each weight in the lane that held it
#pragma unroll 2
    for (int slot = 0; slot < gating.slots; ++slot) {
        const int expert = __shfl_sync(kAllLanes, choice.expert, slot);
        float mine = 0.0f;
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
            mine = expert == lane + 32 * i ? probabilities[i] : mine;
        }
        sum += mine;
        const float weight = __shfl_sync(kAllLanes, mine, expert % 32);
        choice.weight = lane == slot ? weight : choice.weight;
    }
    if (gating.normalize) {
        choice.weight *= reciprocal(fmaxf(lane_sum(sum), gating.least_sum));
    }
    if (gating.score == Gating::softmax_of_chosen) {
        choice.weight = softmax_of_slots(choice.weight, gating.slots);
    }
    choice.weight *= gating.factor;
    return choice;
}

template <bool kWeigh, typename Chosen>
__device__ __forceinline__ Choice choose_experts(const Gating & gating, const float * logits, Chosen chosen) {
    if (gating.experts == 256 && !gating.bias) {
        return choose_experts<kWeigh, 8, true>(gating, logits, chosen);
    }
    if (gating.experts == 128 && !gating.bias) {
        return choose_experts<kWeigh, 4, true>(gating, logits, chosen);
    }
    return gating.experts <= 128 ? choose_experts<kWeigh, 4, false>(gating, logits, chosen)
                                 : choose_experts<kWeigh, kMaxExperts / 32, false>(gating, logits, chosen);
}

} // namespace flashrt
