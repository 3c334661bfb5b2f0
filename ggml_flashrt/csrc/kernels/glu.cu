// Gate and up projections with SwiGLU. A pair of rows is one hidden value: its gate row and its up row.
//
// Every block repeats the top-k, which is quicker than one more kernel in the chain.
#include "core/launch.cuh"
#include "kernels/q8_input.cuh"
#include "kernels/row_stream.cuh"
#include "kernels/top_k.cuh"

namespace flashrt::one_token {

static constexpr int hidden_values(const GluArgs & args) {
    return args.dense[0].rows + args.gating.slots * args.routed[0].rows;
}

// Asks L2 for this block's share of one expert. That takes one instruction, and the streams' own loads many.
static __device__ __forceinline__ void prefetch_share(const Matrix & matrix, int expert) {
    const uint32_t bytes = matrix.expert_bytes();
    const uint32_t share = (bytes / 16 + gridDim.x - 1) / gridDim.x * 16;
    const uint32_t start = blockIdx.x * share;
    if (start < bytes) {
        prefetch(row_of(matrix, expert, 0) + start, min(share, bytes - start));
    }
}

// The last warp finds the route. Its barrier, the block's first, publishes the experts and the input.
static __device__ __forceinline__ void find_route(const GluArgs & args, int32_t * experts) {
    const int lane = threadIdx.x % 32;
    const auto publish = [&](const Choice & choice) {
        if (lane < args.gating.slots) {
            experts[lane] = choice.expert;
        }
        block_barrier();
#ifndef NOPF
        if (lane < args.gating.slots) {
            prefetch_share(args.routed[0], choice.expert);
            prefetch_share(args.routed[1], choice.expert);
        }
#endif
    };
    Choice choice{};
    if (args.logits) {
        choice = choose_experts(args.gating, args.logits, publish);
    } else {
        if (lane < args.gating.slots) {
            choice = {args.ids[lane], args.weights[lane]};
        }
        publish(choice);
    }
    if (blockIdx.x == 0 && lane < args.gating.slots) {
        args.route->ids[lane] = choice.expert;
        args.route->weights[lane] = choice.weight;
    }
    // The down kernel may not read the route before its wait, so its weights are brought as far as L2 from here.
#ifndef NODOWN
    if (lane < args.gating.slots) {
        prefetch_share(args.routed_down, choice.expert);
    }
#endif
}

template <bool kRouted>
static __global__ void __launch_bounds__(kThreads + 32 * kRouted, 2) glu_rows(const __grid_constant__ GluArgs args) {
    extern __shared__ __align__(16) char shared[];
    const SharedInput input(args.input, shared);
    int32_t * experts = reinterpret_cast<int32_t *>(shared + args.input.shared_bytes());
    pdl_begin(args.constant);
    if (kRouted && warp_index() == kWarps) {
        if (args.gating.bias && int(threadIdx.x % 32 * 16) < args.gating.experts) {
            prefetch(args.gating.bias + threadIdx.x % 32 * 16);
        }
        pdl_wait();
        find_route(args, experts);
        return;
    }

    struct Place {
        const Matrix & matrix;
        int expert, row;
    };
    const int side = threadIdx.x / 16 % 2;
    const auto place = [&](int pair) {
        const uint32_t routed = pair - args.dense[0].rows, rows = args.routed[0].rows;
        return !kRouted || pair < args.dense[0].rows
                   ? Place{args.dense[side], 0, pair}
                   : Place{args.routed[side], experts[routed / rows], int(routed % rows)};
    };
    RowStream stream(hidden_values(args), args.input.width / kBlockValues,
                     reinterpret_cast<char *>(experts) + sizeof(Route), [&](int pair) {
                         const Place at = place(pair);
                         return row_of(at.matrix, at.expert, at.row);
                     });
    stream.fill(args.dense[0].rows);
    if (threadIdx.x % 16 == 0 && threadIdx.x < 32 && args.dense[side].scale) {
        prefetch(args.dense[side].scale);
    }
    input.fetch_norm_weight();
    pdl_wait();
    input.load();
    block_barrier();
    if (kRouted) {
        stream.fill(hidden_values(args));
    }

    stream.run(
        input.blocks(),
        [&](int pair) {
            const Place at = place(pair);
            return RowTerms(at.matrix, at.expert, at.row);
        },
        [&](int pair, const RowTerms & terms, float sum) {
            const float gate = fmaf(sum, terms.scale, terms.bias);
            const float up = __shfl_down_sync(kAllLanes, gate, 16);
            if (threadIdx.x % 32 == 0) {
                args.hidden[pair] = swiglu(gate, up);
            }
        });
}

void glu(const Queue & queue, const GluArgs & args) {
    const StreamShape shape(hidden_values(args), queue.device.sm_count);
    const bool routed = args.gating.slots > 0;
    launch(queue, routed ? glu_rows<true> : glu_rows<false>, shape.blocks, kThreads + 32 * routed,
           stream_shared_bytes(args.input, shape.warps), args);
}

} // namespace flashrt::one_token
