// Gate and up projections with their activation. Each block takes a few rows of every expert that runs.
//
// Every block repeats the top-k on a warp of its own, which is quicker than one more kernel in the chain. As soon as it
// has chosen a slot's expert, that slot's warp asks for the rows.
#include "core/launch.cuh"
#include "kernels/moe/top_k.cuh"
#include "kernels/tiles/totals.cuh"

namespace flashrt::tiles {

struct GluHeader {
    Transfer transfers[kMaxSlots + 1]; // the shared expert's, then each slot's
    int32_t experts[kMaxSlots];
    Barrier chosen[kMaxSlots];
};

static_assert(sizeof(GluHeader) <= kHeaderBytes, "the header must fit its place");

// Starts the copy of this block's `rows` gate rows, then as many up rows.
static __device__ __forceinline__ void request_rows(Transfer & transfer, char * tile, const Weights (&matrices)[2],
                                                    int expert, int rows) {
    const int first = blockIdx.x * rows, present = min(rows, matrices[0].rows - first);
    if (present > 0) {
        const size_t start = matrices[0].row(expert, first) - matrices[0].data;
        transfer.copy(tile, matrices[0].data + start, present * matrices[0].row_bytes);
        transfer.copy(tile + rows * matrices[0].row_bytes, matrices[1].data + start, present * matrices[0].row_bytes);
    }
    transfer.commit();
}

static __device__ __forceinline__ void find_route(const GluArgs & args, GluHeader & header) {
    const int lane = threadIdx.x % 32;
    if (args.route.gating.bias && 16 * lane < args.route.gating.experts) {
        prefetch(args.route.gating.bias + 16 * lane);
    }
    pdl_wait();
    const auto publish = [&](int slot, int expert) {
        if (lane == 0) {
            header.experts[slot] = expert;
            header.chosen[slot].arrive();
        }
    };
    Choice choice{};
    if (args.route.logits) {
        choice = choose_experts<true>(args.route.gating, args.route.logits, publish);
    } else {
        choice = lane < args.route.gating.slots ? Choice{args.route.ids[lane], args.route.weights[lane]} : choice;
#pragma unroll 1
        for (int slot = 0; slot < args.route.gating.slots; ++slot) {
            publish(slot, __shfl_sync(kAllLanes, choice.expert, slot));
        }
    }
    if (lane <= args.route.gating.slots && blockIdx.x == 0) {
        const bool routed = lane < args.route.gating.slots, gated = !routed && args.route.shared_gate;
        const float * scales = routed ? args.down_scales[1] : args.down_scales[0];
        args.slots[lane] = {choice.expert, routed ? choice.weight : 1.0f,
                            scales ? scales[routed ? choice.expert : 0] : 1.0f,
                            gated ? sigmoid(args.route.logits[args.route.gating.experts]) : 1.0f};
    }
}

static __global__ void __launch_bounds__(kThreads + 32, 2) gate_and_up_tile(const __grid_constant__ GluArgs args) {
    extern __shared__ __align__(16) char shared[];
    GluHeader & header = *reinterpret_cast<GluHeader *>(shared);
    QuantBlock * const input = reinterpret_cast<QuantBlock *>(shared + kHeaderBytes);
    const int blocks = args.routed[0].blocks(), slots = args.route.gating.slots, warp = warp_index();
    const int shared_rows = args.shared_rows, routed_rows = args.routed_rows;
    const int shared_blocks = 2 * shared_rows * blocks, slot_blocks = 2 * routed_rows * blocks;
    const int tile_blocks = shared_blocks + slots * slot_blocks;
    char * const weights = reinterpret_cast<char *>(input + blocks);
    float2 * const totals = reinterpret_cast<float2 *>(weights + tile_blocks * kBlockBytes);
    pdl_begin(args.constant);
    if (warp == kWarps) {
        if (int(threadIdx.x % 32) <= slots) {
            header.transfers[threadIdx.x % 32].init();
        }
        if (int(threadIdx.x % 32) < slots) {
            header.chosen[threadIdx.x % 32].init(1);
        }
        __syncwarp();
        request_rows(header.transfers[0], weights, args.shared, 0, shared_rows);
    }
    __syncthreads();
    if (warp == kWarps) {
        find_route(args, header);
        return;
    }

    // The row that this thread helps to finish. The shared expert counts as slot -1.
    const int side = threadIdx.x / kRowLanes % 2, pair = int(threadIdx.x / kRowLanes / 2) - shared_rows;
    const int slot = pair < 0 ? -1 : pair / routed_rows, in_tile = pair < 0 ? pair + shared_rows : pair % routed_rows;
    const int rows = slot < 0 ? shared_rows : routed_rows, row = blockIdx.x * rows + in_tile;
    const Weights & matrix = slot < 0 ? args.shared[side] : args.routed[side];
    const bool present = slot < slots && row < matrix.rows;
    const float2 * const mine =
        totals + (slot < 0 ? 0 : shared_blocks + slot * slot_blocks) + (side * rows + in_tile) * blocks;
    float * const out = args.hidden + (slot < 0 ? 0 : args.shared[0].rows + slot * matrix.rows) + row;
    RowPlace place(blocks);
    one_token::load_without_norm<Formats>(args.input, reinterpret_cast<char *>(input));
    barrier_of<kThreads>();

    if (warp < slots) {
        header.chosen[warp].wait();
        request_rows(header.transfers[1 + warp], weights + (shared_blocks + warp * slot_blocks) * kBlockBytes,
                     args.routed, __shfl_sync(kAllLanes, header.experts[warp], 0), routed_rows);
    }
    if (present && slot >= 0) {
        header.chosen[slot].wait();
    }
    const Terms terms = present ? terms_of(matrix, slot < 0 ? 0 : header.experts[slot], row) : Terms{};
#pragma unroll 1
    for (int block = threadIdx.x, landed = 0, next = 0; block < tile_blocks; block += kThreads) {
        for (; block >= landed; ++next) {
            header.transfers[next].wait();
            landed += next ? slot_blocks : shared_blocks;
        }
        totals[block] = block_totals(weights, block, input[place.next()]);
    }
    barrier_of<kThreads>();
    if (32 * warp < (shared_rows + slots * routed_rows) * 2 * kRowLanes) {
        const float value = activated(args.activation, row_sum(mine, present ? blocks : 0), terms);
        if (present && threadIdx.x % (2 * kRowLanes) == 0) {
            *out = value;
        }
    }
}

void launch(const Queue & queue, const Grid & grid, const GluArgs & args) {
    launch_kernel(queue, grid, gate_and_up_tile, args);
}

} // namespace flashrt::tiles
