// Prefill attention on Hopper, for heads of up to 128. A block has 128 rows.
//
// A first kernel reads the mask and lists the tiles of cells that each run can see, so a sliding window, the causal
// edge and other sequences' cells cost nothing. A producer warpgroup gathers those tiles. Two consumer warpgroups
// drift apart, so that one's softmax runs under the other's MMAs.
#include "kernels/attention/mask_tiles.cuh"
#include "kernels/attention/prefill.cuh"

namespace flashrt::attention {
namespace {

using namespace prefill;

constexpr int kListThreads = ListArgs::kThreads;
constexpr int kSlots = 4;

__global__ void __launch_bounds__(kListThreads) list_tiles(const __grid_constant__ ListArgs args) {
    __shared__ uint8_t seen[PrefillArgs::kMostTiles];
    const int lane = threadIdx.x % 32;
    pdl_begin(args.mask_is_input);
    classify_tiles(args, blockIdx.y, blockIdx.x * args.run_queries(), args.run_queries(), seen);
    pdl_wait();
    __syncthreads();
    if (warp_index() == 0) {
        uint16_t * list = list_of(args, blockIdx.x, blockIdx.y);
        int length = 0;
        for (int start = 0; start < args.tiles(); start += 32) {
            const int tile = start + lane, state = tile < args.tiles() ? seen[tile] : 0;
            const uint32_t kept = __ballot_sync(kAllLanes, state & kTileIsVisible);
            if (state & kTileIsVisible) {
                list[1 + length + __popc(kept & ((1u << lane) - 1))] = 2 * tile + (state & kTileIsBiased);
            }
            length += __popc(kept);
        }
        if (lane == 0) {
            list[0] = length;
        }
    }
}

template <int kPanels>
struct Shared {
    char keys[kSlots][kPanels][kPanelBytes];
    char values[kSlots][kPanels][kPanelBytes];
    // Each consumer's own fragments of Q. They cannot stay in registers: ptxas 13.0 reuses those of an MMA operand
    // that is the same in every turn of a loop.
    uint4 queries[8 * kPanels][2 * kGroupThreads];
    Barrier full[kSlots], empty[kSlots];
    uint16_t list[PrefillArgs::kMostTiles];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <int kPanels>
__device__ __forceinline__ void produce(const PrefillArgs & args, Shared<kPanels> & shared, int length) {
    const int first = threadIdx.x / 8, piece = threadIdx.x % 8, sequence = blockIdx.z;
    const CacheReader keys(args.k, sequence, blockIdx.x, piece), values(args.v, sequence, blockIdx.x, piece);
#pragma unroll 1
    for (int step = 0; step < length; ++step) {
        uint32_t cells[kTileCells / 16];
#pragma unroll
        for (int i = 0; i < kTileCells / 16; ++i) {
            cells[i] = cell_of(args, sequence, shared.list[step] / 2 * kTileCells + first + 16 * i);
        }
        const int slot = step % kSlots;
        shared.empty[slot].wait_idly((step / kSlots & 1) ^ 1);
#pragma unroll
        for (int i = 0; i < kTileCells / 16; ++i) {
#pragma unroll
            for (int panel = 0; panel < kPanels; ++panel) {
                const int at = swizzled(first, piece) + 16 * i * kRowBytes;
                keys.copy(shared.keys[slot][panel] + at, cells[i], 8 * panel);
                values.copy(shared.values[slot][panel] + at, cells[i], 8 * panel);
            }
        }
        shared.full[slot].arrive_after_copies();
    }
    commit_copies();
    await_copies<0>();
}

template <int kPanels>
__device__ __forceinline__ void consume(const PrefillArgs & args, Shared<kPanels> & shared, int length) {
    Sums<kPanels> sums(args, 16 * (warp_index() - 4));
    uint4 q[8 * kPanels]; // low and high in turn
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float2 * from = reinterpret_cast<const float2 *>(sums.row(half).values(args)) + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 8 * kPanels; ++i) {
            const QueryPair pair(from[4 * i], args.scale);
            reinterpret_cast<uint32_t *>(&q[i / 2 * 2])[i % 2 * 2 + half] = pair.low;
            reinterpret_cast<uint32_t *>(&q[i / 2 * 2 + 1])[i % 2 * 2 + half] = pair.high;
        }
    }
#pragma unroll
    for (int i = 0; i < 8 * kPanels; ++i) {
        shared.queries[i][threadIdx.x - kGroupThreads] = q[i];
    }

#pragma unroll 1
    for (int step = 0; step < length; ++step) {
        const int slot = step % kSlots;
        float scores[32] = {};
        sums.begin(scores, uniform(shared.list[step]));
        shared.full[slot].wait(step / kSlots & 1);
        fence_shared();
#pragma unroll
        for (int i = 0; i < 8 * kPanels; ++i) {
            q[i] = shared.queries[i][threadIdx.x - kGroupThreads];
        }
#pragma unroll
        for (uint4 & operand : q) {
            pin(operand);
        }
        pin(scores);
        fence_registers();
        const uint64_t keys = describe(shared.keys[slot]);
#pragma unroll
        for (int i = 0; i < 8 * kPanels; ++i) {
            mma_f16(scores, q[i], keys + (i / 8 * kPanelBytes + i / 2 % 4 * 32) / 16);
        }
        commit_mmas();
        await_mmas<0>();
        pin(scores);

        sums.weigh(scores);
        sums.add(scores, shared.values[slot]);
        if (threadIdx.x % 32 == 0) {
            shared.empty[slot].arrive();
        }
    }
    sums.store();
}

#endif

template <int kPanels>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    attend_run([[maybe_unused]] const __grid_constant__ PrefillArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(16) char memory[];
    auto & shared = *reinterpret_cast<Shared<kPanels> *>(align_tile(memory));
    if (threadIdx.x < kSlots) {
        shared.full[threadIdx.x].init(kGroupThreads);
        shared.empty[threadIdx.x].init(2 * kGroupThreads / 32);
    }
    const int length = await_list(args, shared.list);
    if (warp_index() < 4) {
        give_up_registers<72>();
        produce(args, shared, length);
    } else {
        claim_registers<216>();
        consume(args, shared, length);
    }
#endif
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const ListArgs & args) {
    launch_kernel(queue, grid, list_tiles, args);
}

void launch(const Queue & queue, const Grid & grid, const PrefillArgs & args) {
    with_head_size<128>(args.head_size, [&](auto size) {
        using Aligned = char[sizeof(Shared<size / 64>) + 1024];
        launch_with<Aligned, PrefillArgs::kSharedBytes>(queue, grid, attend_run<size / 64>, args);
    });
}

} // namespace flashrt::attention
