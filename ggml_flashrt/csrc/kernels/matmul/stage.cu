// Norms and stages one row in each block. One more warp routes that row's token.
#include "core/launch.cuh"
#include "kernels/matmul/fp8_rounding.cuh"
#include "kernels/matmul/staging.cuh"
#include "kernels/moe/top_k.cuh"
#include "kernels/rows/norm.cuh"

namespace flashrt::batched {

constexpr int kRowThreads = StageArgs::kRowThreads;

static __device__ __forceinline__ void route_token(const Routing & routing, int token) {
    const Groups & groups = routing.groups;
    const int slot = threadIdx.x % 32, pair = token * groups.slots + slot;
    const bool used = slot < groups.slots;
    Choice choice{};
    int place = 0;
    if (routing.logits) {
        // The atomics leave together, and return while the weights are found.
        const auto enter = [&](int chosen_slot, int expert) {
            choice.expert = slot == chosen_slot ? expert : choice.expert;
            if (chosen_slot == groups.slots - 1 && used) {
                place = atomicAdd(groups.counts + choice.expert, 1);
            }
        };
        choice = choose_experts<true>(routing.gating, routing.logits + size_t(token) * groups.experts, enter);
    } else if (used) {
        choice = {routing.given_ids[token * routing.given_stride + slot],
                  routing.given_weights ? routing.given_weights[pair] : 0.0f};
        place = atomicAdd(groups.counts + choice.expert, 1);
    }
    if (used) {
        routing.ids[pair] = choice.expert;
        routing.weights[pair] = choice.weight;
        groups.members[size_t(choice.expert) * groups.pairs + place] = pair;
        if (groups.head_for_each()) {
            groups.heads[pair] = {choice.expert, place};
        } else if (place % groups.size == 0) {
            groups.heads[atomicAdd(groups.counts + groups.experts, 1)] = {choice.expert, place};
        }
    }
}

// At four blocks to an SM, an H100 stages 512 short rows at once.
template <int kQuads, bool kFp8>
static __global__ void __launch_bounds__(kRowThreads + 32, kQuads == 2 ? 4 : 2)
    stage_row(const __grid_constant__ StageArgs args) {
    __shared__ __align__(16) float warp_squares[kRowThreads / 32];
    const int quads = args.width / 4, warp = warp_index();
    const size_t start = size_t(blockIdx.x) * quads;
    const int first = blockIdx.y * kQuads * kRowThreads + threadIdx.x;
    pdl_release(); // this kernel is small and brief, so the matmul's weights need the head start
    if (warp == kRowThreads / 32) {
        pdl_wait();
        if (blockIdx.y == 0 && int(blockIdx.x) * args.routing.groups.slots < args.routing.groups.pairs) {
            route_token(args.routing, blockIdx.x);
        }
        return;
    }
    const auto load = [&](const float * row, float4(&to)[kQuads]) {
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            const int quad = first + i * kRowThreads;
            to[i] = row && quad < quads ? reinterpret_cast<const float4 *>(row)[quad] : float4{};
        }
    };
    float4 weights[kQuads], values[kQuads];
    pdl_begin(args.constant);
    load(args.norm.weight, weights);
    pdl_wait();
    load(args.x + 4 * start, values);

    if (args.norm.weight) {
        const float factor = block_norm_factor<kRowThreads, 1>(values, warp_squares, args.width, args.norm.eps);
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            values[i] = values[i] * factor * weights[i];
        }
    }
    fp8::Rounder round(args.fp8);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
        const int quad = first + i * kRowThreads;
        if (quad < quads) {
            if constexpr (kFp8) {
                fp8::store_quad(reinterpret_cast<uint8_t *>(args.staged) + 4 * start, 4 * quad, values[i], round);
            } else {
                store_staged(args.staged + size_t(blockIdx.x) * staged_width(args.width), 4 * quad, values[i],
                             args.wide);
            }
            if (args.normed) {
                reinterpret_cast<float4 *>(args.normed)[start + quad] = values[i];
            }
        }
    }
}

void launch(const Queue & queue, const Grid & grid, const StageArgs & args) {
    constexpr int kMostQuads = kMaxNormWidth / 4 / kRowThreads;
    const auto short_rows = args.fp8.inverse ? stage_row<2, true> : stage_row<2, false>;
    const auto long_rows = args.fp8.inverse ? stage_row<kMostQuads, true> : stage_row<kMostQuads, false>;
    launch_kernel(queue, grid, args.quads() == 2 ? short_rows : long_rows, args);
}

} // namespace flashrt::batched
