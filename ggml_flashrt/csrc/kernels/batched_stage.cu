// Norms and stages one row in each block. One more warp routes that row's token.
#include "core/launch.cuh"
#include "kernels/staging.cuh"
#include "kernels/top_k.cuh"

namespace flashrt::batched {

constexpr int kRowThreads = 256;

static __device__ __forceinline__ void route_token(const Routing & routing, int token) {
    const Groups & groups = routing.groups;
    const int slot = threadIdx.x % 32, pair = token * groups.slots + slot;
    const bool used = slot < groups.slots;
    Choice choice{};
    if (routing.logits) {
        choice = choose_experts(routing.gating, routing.logits + size_t(token) * groups.experts, [](int, int) {});
    } else if (used) {
        choice = {routing.given_ids[token * routing.given_stride + slot],
                  routing.given_weights ? routing.given_weights[pair] : 0.0f};
    }
    if (used) {
        const int place = atomicAdd(groups.counts + choice.expert, 1);
        routing.ids[pair] = choice.expert;
        routing.weights[pair] = choice.weight;
        groups.members[size_t(choice.expert) * groups.pairs + place] = pair;
        if (place % groups.size == 0) {
            groups.heads[atomicAdd(groups.counts + groups.experts, 1)] = {choice.expert, place};
        }
    }
}

static __global__ void __launch_bounds__(kRowThreads + 32) stage_row(const __grid_constant__ StageArgs args) {
    __shared__ __align__(16) float warp_squares[kRowThreads / 32];
    const int quads = args.width / 4, warp = warp_index();
    const float4 * weight = reinterpret_cast<const float4 *>(args.norm.weight);
    pdl_release(); // this kernel is small and brief, so the matmul's weights need the head start
    pdl_begin(args.constant);
    for (int quad = 2 * threadIdx.x; weight && quad < quads; quad += 2 * blockDim.x) {
        prefetch(weight + quad);
    }
    pdl_wait();
    if (warp == kRowThreads / 32) {
        if (int(blockIdx.x) * args.routing.groups.slots < args.routing.groups.pairs) {
            route_token(args.routing, blockIdx.x);
        }
        return;
    }

    const size_t start = size_t(blockIdx.x) * quads;
    const float4 * x = reinterpret_cast<const float4 *>(args.x) + start;
    float factor = 1.0f;
    if (weight) {
        float squares = 0.0f;
#pragma unroll 4
        for (int quad = threadIdx.x; quad < quads; quad += kRowThreads) {
            squares += sum_of_squares(x[quad]);
        }
        squares = lane_sum(squares);
        if (threadIdx.x % 32 == 0) {
            warp_squares[warp] = squares;
        }
        barrier_of<kRowThreads>();
        factor = rms_factor(tree_sum<kRowThreads / 32>(warp_squares), args.width, args.norm.eps);
    }
    constexpr int kAhead = 4; // loads come first, since a store may alias them
    for (int first = threadIdx.x; first < quads; first += kAhead * kRowThreads) {
        float4 values[kAhead];
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
            const int quad = first + i * kRowThreads;
            if (quad < quads) {
                values[i] = weight ? x[quad] * factor * weight[quad] : x[quad];
            }
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) {
            const int quad = first + i * kRowThreads;
            if (quad < quads) {
                store_staged(args.staged + size_t(blockIdx.x) * staged_width(args.width), 4 * quad, values[i],
                             args.wide);
                if (args.normed) {
                    reinterpret_cast<float4 *>(args.normed)[start + quad] = values[i];
                }
            }
        }
    }
}

void stage(const Queue & queue, const StageArgs & args) {
    launch(queue, stage_row, args.rows, kRowThreads + (args.routing.groups.pairs ? 32 : 0), 0, args);
}

void clear_groups(const Queue & queue, const Groups & groups) {
    check(cudaMemsetAsync(groups.counts, 0, (groups.experts + 1) * sizeof(int32_t), queue.stream),
          "clearing expert groups");
}

} // namespace flashrt::batched
