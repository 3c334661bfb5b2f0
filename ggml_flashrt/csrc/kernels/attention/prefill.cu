// Prefill attention on Hopper. A block's 128 rows are a run of queries times the query heads of one KV head.
//
// A first kernel reads the mask and lists the tiles of cells that each run can see, so a sliding window, the causal
// edge and other sequences' cells cost nothing. A producer warpgroup gathers those tiles. Two consumer warpgroups
// drift apart, so that one's softmax runs under the other's MMAs.
//
// Rounding Q to F16 is most of stock's error on trained models, so Q goes in as a high and a low half.
#include "core/launch.cuh"
#include "kernels/attention/cache.h"
#include "kernels/attention/mask_tiles.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace flashrt::attention {
namespace {

using namespace sm90;

constexpr int kTileCells = PrefillArgs::kTileCells;
constexpr int kListThreads = ListArgs::kThreads;
constexpr int kSlots = 4;
constexpr int kPanelBytes = kTileCells * kRowBytes; // 64 of a head's values for each cell

// A list is its length, then 2 * tile + (whether the tile's mask has anything but zeros).
__device__ __forceinline__ uint16_t * list_of(const PrefillArgs & args, int run, int sequence) {
    return args.tile_lists + (size_t(sequence) * args.runs() + run) * (args.tiles() + 1);
}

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

__device__ __forceinline__ uint32_t pack(float a, float b) {
    return bit_cast<uint32_t>(__floats2half2_rn(a, b));
}

template <int kPanels>
__device__ __forceinline__ void consume(const PrefillArgs & args, Shared<kPanels> & shared, int run, int length) {
    constexpr float kLog2E = 1.4426950408889634f;
    const int lane = threadIdx.x % 32, t = lane % 4, ratio = args.heads / args.kv_heads, sequence = blockIdx.z;
    int queries[2], heads[2];
    bool stored[2];
    uint4 q[8 * kPanels]; // low and high in turn
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = 16 * (warp_index() - 4) + 8 * half + lane / 4, query = run * args.run_queries() + row / ratio;
        stored[half] = row / ratio < args.run_queries() && query < args.queries;
        queries[half] = stored[half] ? query : run * args.run_queries();
        heads[half] = blockIdx.x * ratio + row % ratio;
        const float2 * from =
            reinterpret_cast<const float2 *>(args.q + sequence * args.q_sequence_stride +
                                             heads[half] * args.q_head_stride + queries[half] * args.q_query_stride) +
            t;
        const float scale = args.scale * kLog2E;
#pragma unroll
        for (int i = 0; i < 4 * kPanels; ++i) {
#pragma unroll
            for (int part = 0; part < 2; ++part) {
                const float2 raw = from[8 * i + 4 * part], x{raw.x * scale, raw.y * scale};
                const float2 kept = __half22float2(__float22half2_rn(x));
                reinterpret_cast<uint32_t *>(&q[2 * i])[2 * part + half] = pack(x.x - kept.x, x.y - kept.y);
                reinterpret_cast<uint32_t *>(&q[2 * i + 1])[2 * part + half] = pack(x.x, x.y);
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 8 * kPanels; ++i) {
        shared.queries[i][threadIdx.x - kGroupThreads] = q[i];
    }

    float out[kPanels][32] = {};
    Softmax<Rounding::prefill> softmax[2];
#pragma unroll 1
    for (int step = 0; step < length; ++step) {
        const int slot = step % kSlots, entry = __shfl_sync(kAllLanes, shared.list[step], 0);
        float scores[32] = {};
        if (entry & 1) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const half2 * mask =
                    reinterpret_cast<const half2 *>(args.mask + sequence * args.mask_stride +
                                                    queries[half] * args.mask_query_stride + entry / 2 * kTileCells) +
                    t;
#pragma unroll
                for (int n = 0; n < 8; ++n) {
                    const float2 bias = __half22float2(mask[4 * n]);
                    scores[4 * n + 2 * half] = bias.x * kLog2E;
                    scores[4 * n + 2 * half + 1] = bias.y * kLog2E;
                }
            }
        }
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
        const uint64_t keys = describe(shared.keys[slot]), values = describe(shared.values[slot]);
#pragma unroll
        for (int i = 0; i < 8 * kPanels; ++i) {
            mma_f16(scores, q[i], keys + (i / 8 * kPanelBytes + i / 2 % 4 * 32) / 16);
        }
        commit_mmas();
        await_mmas<0>();
        pin(scores);

        float fades[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float best = softmax[half].top, sum = 0.0f;
#pragma unroll
            for (int n = 0; n < 8; ++n) {
                best = fmaxf(best, fmaxf(scores[4 * n + 2 * half], scores[4 * n + 2 * half + 1]));
            }
            fades[half] = softmax[half].raise(lane_max<4>(best));
#pragma unroll
            for (int n = 0; n < 16; ++n) {
                float & score = scores[n / 2 * 4 + 2 * half + n % 2];
                score = softmax[half].weight(score);
                sum += score;
            }
            softmax[half].add(fades[half], sum);
        }
        if (__any_sync(kAllLanes, fades[0] != 1.0f || fades[1] != 1.0f)) {
#pragma unroll
            for (int i = 0; i < 32 * kPanels; ++i) {
                out[i / 32][i % 32] *= fades[i / 2 % 2];
            }
        }
        uint4 weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float * p = scores + 8 * i;
            weights[i] = {pack(p[0], p[1]), pack(p[2], p[3]), pack(p[4], p[5]), pack(p[6], p[7])};
            pin(weights[i]);
        }
#pragma unroll
        for (auto & panel : out) {
            pin(panel);
        }
        fence_registers();
#pragma unroll
        for (int i = 0; i < 4 * kPanels; ++i) {
            mma_f16_transposed(out[i % kPanels], weights[i / kPanels],
                               values + (i % kPanels * kPanelBytes + i / kPanels * 16 * kRowBytes) / 16);
        }
        commit_mmas();
        await_mmas<0>();
#pragma unroll
        for (auto & panel : out) {
            pin(panel);
        }
        if (lane == 0) {
            shared.empty[slot].arrive();
        }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float sink = args.sinks ? softmax[half].weight(args.sinks[heads[half]] * kLog2E) : 0.0f;
        const float inverse = reciprocal(lane_sum<4>(softmax[half].total) + sink);
        const size_t row = (size_t(sequence) * args.queries + queries[half]) * args.heads + heads[half];
        float2 * to = reinterpret_cast<float2 *>(args.out + row * 64 * kPanels) + t;
#pragma unroll
        for (int n = 0; n < 8 * kPanels; ++n) {
            const float * sums = out[n / 8] + n % 8 * 4 + 2 * half;
            if (stored[half]) {
                to[4 * n] = {sums[0] * inverse, sums[1] * inverse};
            }
        }
    }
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
    pdl_wait();
    const int run = gridDim.y - 1 - blockIdx.y; // late queries see the most, so they start first
    const uint16_t * list = list_of(args, run, blockIdx.z);
    const int length = __shfl_sync(kAllLanes, list[0], 0);
    for (int i = threadIdx.x; i < length; i += blockDim.x) {
        shared.list[i] = list[1 + i];
    }
    __syncthreads();
    if (warp_index() < 4) {
        give_up_registers<72>();
        produce(args, shared, length);
    } else {
        claim_registers<216>();
        consume(args, shared, run, length);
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
