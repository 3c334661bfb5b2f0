// Gate and up projections with SwiGLU. Each block takes a few rows of the shared expert and of every chosen one.
//
// Every block repeats the top-k on a warp of its own, which is quicker than one more kernel in the chain. As soon as it
// has chosen a slot's expert, that slot's warp asks for the rows.
#include "core/launch.cuh"
#include "kernels/matvec/input.cuh"
#include "kernels/matvec/row_sum.cuh"
#include "kernels/moe/top_k.cuh"
#include "kernels/ptx/transfer.cuh"

namespace flashrt::one_token {

struct GluLaunch : MoeGluArgs {
    MoeGluShape shape;
};

struct GluHeader {
    Transfer transfers[kMaxSlots + 1]; // the shared expert's, then each slot's
    int32_t experts[kMaxSlots];
    Barrier chosen[kMaxSlots];
};

static_assert(sizeof(GluHeader) <= kHeaderBytes, "the header must fit its place");

// Starts the copy of this block's `rows` gate rows, then as many up rows.
static __device__ __forceinline__ void request_rows(Transfer & transfer, char * tile, const Matrix (&matrices)[2],
                                                    int expert, int rows) {
    const int first = blockIdx.x * rows, present = min(rows, matrices[0].rows - first);
    if (present > 0) {
        const size_t start = matrices[0].row(expert, first) - matrices[0].data;
        transfer.copy(tile, matrices[0].data + start, present * matrices[0].row_bytes());
        transfer.copy(tile + rows * matrices[0].row_bytes(), matrices[1].data + start,
                      present * matrices[0].row_bytes());
    }
    transfer.commit();
}

static __device__ __forceinline__ void find_route(const GluLaunch & args, GluHeader & header) {
    const int lane = threadIdx.x % 32;
    if (args.gating.bias && 16 * lane < args.gating.experts) {
        prefetch(args.gating.bias + 16 * lane);
    }
    pdl_wait();
    const auto publish = [&](int slot, int expert) {
        if (lane == 0) {
            header.experts[slot] = expert;
            header.chosen[slot].arrive();
        }
    };
    Choice choice{};
    if (args.logits) {
        choice = choose_experts(args.gating, args.logits, publish);
    } else {
        choice = lane < args.gating.slots ? Choice{args.ids[lane], args.weights[lane]} : choice;
#pragma unroll 1
        for (int slot = 0; slot < args.gating.slots; ++slot) {
            publish(slot, __shfl_sync(kAllLanes, choice.expert, slot));
        }
    }
    if (lane < args.gating.slots && blockIdx.x == 0) {
        args.route->slots[lane] = {choice.expert, choice.weight,
                                   args.down_scales ? args.down_scales[choice.expert] : 1.0f};
    }
}

static __global__ void __launch_bounds__(kThreads + 32, 2) moe_glu_tile(const __grid_constant__ GluLaunch args) {
    extern __shared__ __align__(16) char shared[];
    GluHeader & header = *reinterpret_cast<GluHeader *>(shared);
    const SharedInput input(args.input, shared + kHeaderBytes);
    const int blocks = args.routed[0].blocks(), slots = args.gating.slots, warp = warp_index();
    const int shared_rows = args.shape.shared_rows, routed_rows = args.shape.routed_rows;
    const int shared_blocks = 2 * shared_rows * blocks, slot_blocks = 2 * routed_rows * blocks;
    const int tile_blocks = shared_blocks + slots * slot_blocks;
    char * const weights = shared + kHeaderBytes + args.input.shared_bytes();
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
    const Matrix & matrix = slot < 0 ? args.shared[side] : args.routed[side];
    const bool present = slot < slots && row < matrix.rows;
    const float2 * const mine =
        totals + (slot < 0 ? 0 : shared_blocks + slot * slot_blocks) + (side * rows + in_tile) * blocks;
    float * const out = args.hidden + (slot < 0 ? 0 : args.shared[0].rows + slot * matrix.rows) + row;
    RowPlace place(blocks);
    pdl_wait();
    input.load();
    barrier_of<kThreads>();

    if (warp < slots) {
        header.chosen[warp].wait();
        request_rows(header.transfers[1 + warp], weights + (shared_blocks + warp * slot_blocks) * kBlockBytes,
                     args.routed, __shfl_sync(kAllLanes, header.experts[warp], 0), routed_rows);
    }
    if (present && slot >= 0) {
        header.chosen[slot].wait();
    }
    const RowTerms terms = present ? RowTerms(matrix, slot < 0 ? 0 : header.experts[slot], row) : RowTerms();
#pragma unroll 1
    for (int block = threadIdx.x, landed = 0, next = 0; block < tile_blocks; block += kThreads) {
        for (; block >= landed; ++next) {
            header.transfers[next].wait();
            landed += next ? slot_blocks : shared_blocks;
        }
        totals[block] = block_totals(weights, block, input.blocks()[place.next()]);
    }
    barrier_of<kThreads>();
    if (32 * warp < (shared_rows + slots * routed_rows) * 2 * kRowLanes) {
        const float value = gated(row_sum(mine, present ? blocks : 0), terms);
        if (present && threadIdx.x % (2 * kRowLanes) == 0) {
            *out = value;
        }
    }
}

void moe_glu(const Queue & queue, const MoeGluArgs & args) {
    const MoeGluShape shape(queue.device, args.input.width, args.shared[0].rows, args.routed[0].rows,
                            args.gating.slots);
    launch(queue, moe_glu_tile, on_every_sm(queue, shape.blocks), kThreads + 32, shape.shared_bytes,
           GluLaunch{args, shape});
}

} // namespace flashrt::one_token
