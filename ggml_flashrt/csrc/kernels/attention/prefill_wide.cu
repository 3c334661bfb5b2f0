// Prefill attention on Hopper, for heads of 256. Shared memory holds only 64 rows and two tiles, so the two consumer
// warpgroups have the same rows, take the tiles in turn, and join their sums at the end. Each has two producer warps.
#include "kernels/attention/prefill.cuh"

namespace flashrt::attention {
namespace {

using namespace prefill;

constexpr int kPanels = WidePrefillArgs::kHeadSize / 64;

using Panels = char[kPanels][kPanelBytes];

struct Shared {
    Panels queries[2];  // low and high
    Panels tiles[2][2]; // of each consumer: K and V
    Barrier full[2][2], empty[2][2];
    float4 softmaxes[kGroupThreads];
    uint16_t list[PrefillArgs::kMostTiles];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kProducerThreads = kGroupThreads / 2;

__device__ __forceinline__ void produce(const PrefillArgs & args, Shared & shared, int length) {
    const int own = warp_index() / 2, first = threadIdx.x % kProducerThreads / 8, piece = threadIdx.x % 8;
    const CacheReader readers[2] = {{args.k, int(blockIdx.z), int(blockIdx.x), piece},
                                    {args.v, int(blockIdx.z), int(blockIdx.x), piece}};
#pragma unroll 1
    for (int step = own; step < length; step += 2) {
        uint32_t cells[kTileCells / 8];
#pragma unroll
        for (int i = 0; i < kTileCells / 8; ++i) {
            cells[i] = cell_of(args, blockIdx.z, shared.list[step] / 2 * kTileCells + first + 8 * i);
        }
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            shared.empty[own][side].wait((step / 2 & 1) ^ 1);
#pragma unroll
            for (int i = 0; i < kTileCells / 8 * kPanels; ++i) {
                readers[side].copy(shared.tiles[own][side][i % kPanels] + swizzled(first, piece) +
                                       i / kPanels * 8 * kRowBytes,
                                   cells[i / kPanels], i % kPanels * 8);
            }
            shared.full[own][side].arrive_after_copies();
        }
    }
    commit_copies();
    await_copies<0>();
}

// A warp takes every eighth row, and a lane eight of its values.
__device__ __forceinline__ void keep_queries(const PrefillArgs & args, Shared & shared) {
    const int first = warp_index() - 4, lane = threadIdx.x % 32;
    float4 values[8][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float4 * from = reinterpret_cast<const float4 *>(Row(args, first + 8 * i).values(args)) + 2 * lane;
        values[i][0] = from[0];
        values[i][1] = from[1];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float4 x = values[i][0], y = values[i][1];
        const QueryPair a({x.x, x.y}, args.scale), b({x.z, x.w}, args.scale), c({y.x, y.y}, args.scale),
            d({y.z, y.w}, args.scale);
        const int at = swizzled(first + 8 * i, lane % 8);
        *reinterpret_cast<uint4 *>(shared.queries[0][lane / 8] + at) = {a.low, b.low, c.low, d.low};
        *reinterpret_cast<uint4 *>(shared.queries[1][lane / 8] + at) = {a.high, b.high, c.high, d.high};
    }
    fence_shared();
    barrier_of<2 * kGroupThreads>();
}

// The second consumer's sums go through its own tiles. True in the first, which then has those of both.
__device__ __forceinline__ bool join(Sums<kPanels> & sums, Shared & shared, bool is_second) {
    const int thread = threadIdx.x % kGroupThreads;
    float4 * const parts = reinterpret_cast<float4 *>(shared.tiles[1]) + thread;
    barrier_of<2 * kGroupThreads>();
    if (is_second) {
        shared.softmaxes[thread] = bit_cast<float4>(sums.softmax);
#pragma unroll
        for (int i = 0; i < 8 * kPanels; ++i) {
            const float * own = sums.out[i / 8] + i % 8 * 4;
            parts[i * kGroupThreads] = {own[0], own[1], own[2], own[3]};
        }
    }
    barrier_of<2 * kGroupThreads>();
    if (is_second) {
        return false;
    }
    const float4 other = shared.softmaxes[thread];
    const auto upper = sums.softmax[0].merge({other.x, other.y}), lower = sums.softmax[1].merge({other.z, other.w});
#pragma unroll
    for (int i = 0; i < 8 * kPanels; ++i) {
        const float4 part = parts[i * kGroupThreads];
        float * own = sums.out[i / 8] + i % 8 * 4;
        own[0] = upper(own[0], part.x);
        own[1] = upper(own[1], part.y);
        own[2] = lower(own[2], part.z);
        own[3] = lower(own[3], part.w);
    }
    return true;
}

__device__ __forceinline__ void consume(const PrefillArgs & args, Shared & shared, int length) {
    keep_queries(args, shared);
    const int own = warp_index() / 4 - 1;
    Sums<kPanels> sums(args, warp_index() % 4 * 16);
    const auto await_tile = [&](int side, int step) {
        shared.full[own][side].wait(step / 2 & 1);
        fence_shared();
    };
    const auto give_back = [&](int side) {
        if (threadIdx.x % 32 == 0) {
            shared.empty[own][side].arrive();
        }
    };
#pragma unroll 1
    for (int step = own; step < length; step += 2) {
        float scores[32] = {};
        sums.begin(scores, uniform(shared.list[step]));
        await_tile(0, step);
        pin(scores);
        fence_registers();
        const uint64_t queries = describe(shared.queries), keys = describe(shared.tiles[own][0]);
#pragma unroll
        for (int i = 0; i < 8 * kPanels; ++i) {
            const int at = i / 8 * kPanelBytes + i / 2 % 4 * 32;
            mma_f16(scores, queries + (i % 2 * sizeof(Panels) + at) / 16, keys + at / 16);
        }
        commit_mmas();
        await_mmas<0>();
        pin(scores);
        give_back(0);
        sums.weigh(scores);
        await_tile(1, step);
        sums.add(scores, shared.tiles[own][1]);
        give_back(1);
    }
    if (join(sums, shared, own)) {
        sums.store();
    }
}

#endif

__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    attend_wide_run([[maybe_unused]] const __grid_constant__ WidePrefillArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(16) char memory[];
    Shared & shared = *reinterpret_cast<Shared *>(align_tile(memory));
    if (threadIdx.x < 4) {
        shared.full[threadIdx.x / 2][threadIdx.x % 2].init(kProducerThreads);
        shared.empty[threadIdx.x / 2][threadIdx.x % 2].init(kGroupThreads / 32);
    }
    const int length = await_list(args, shared.list);
    if (warp_index() < 4) {
        give_up_registers<56>();
        produce(args, shared, length);
    } else {
        claim_registers<224>();
        consume(args, shared, length);
    }
#endif
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const WidePrefillArgs & args) {
    launch_with<char[sizeof(Shared) + 1024], PrefillArgs::kSharedBytes>(queue, grid, attend_wide_run, args);
}

} // namespace flashrt::attention
