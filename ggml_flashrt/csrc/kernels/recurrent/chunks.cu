// The state's walk through a prefill, 16 steps at a time on tensor cores.
//
// A delta net's step is S' = a S + u k, where u = b (v - a S k), and its query reads S' q. Let S be the state at a
// chunk's start, and G the product of the decays a up to a step. The step's residual is r = v - G S k. Every u of the
// chunk is linear in those residuals, by factors that need only the keys and the gates. So
//
//   read  = G S q + to_read r
//   S'    = G S   + (to_state r) K
//
// One kernel finds the two 16 x 16 matrices for all chunks at once, and the next walks through them. Mamba-2 is the
// same with u = b v, and so r = v.
#include "core/launch.cuh"
#include "kernels/ptx/halves.cuh"
#include "kernels/ptx/transfer.cuh"
#include "kernels/recurrent/steps.cuh"

namespace flashrt::recurrent {
namespace {

constexpr int kChunk = ChunkArgs::kChunk, kKeyTiles = kKeySize / 16;

// Which way a product runs through a matrix whose rows are steps.
enum class Operand {
    first,       // its rows are the product's rows
    transposed,  // they are the product's columns
    step_by_step // they are summed over
};

template <Operand kOperand, int kWidth>
__device__ __forceinline__ SplitTile load_tile(const ChunkArgs::Matrix<kWidth> & matrix, int tile) {
    const int lane = threadIdx.x % 32, near = lane / 8 % 2, far = lane / 16;
    const bool across_first = kOperand == Operand::transposed;
    const int row = lane % 8 + 8 * (across_first ? far : near), place = 16 * tile + 8 * (across_first ? near : far);
    return {load_tiles < kOperand == Operand::step_by_step > (&matrix.halves[0][row][place]),
            load_tiles < kOperand == Operand::step_by_step > (&matrix.halves[1][row][place])};
}

// Each of 16 lanes finds what one step's residual adds, and so a column of both matrices.
template <RecurrentPlan::Kind kKind>
__device__ __forceinline__ void fold_head(const float (&dots)[2][kChunk][kChunk], const float (&gates)[kChunk][2],
                                          float skip, ChunkArgs::Head & head) {
    const int column = threadIdx.x % kChunk;
    const auto keep = [&](ChunkArgs::Matrix<kChunk> & matrix, int row, float x) {
        const uint2 pair = split_pair(x, 0.0f);
        matrix.halves[0][row][column] = pair.x;
        matrix.halves[1][row][column] = pair.y;
    };
    float changes[kChunk], decay = 1.0f; // each earlier step's u, decayed up to this one
#pragma unroll
    for (int step = 0; step < kChunk; ++step) {
        float known = 0.0f, read = 0.0f;
#pragma unroll
        for (int earlier = 0; earlier < step; ++earlier) {
            changes[earlier] *= gates[step][0];
            known = kKind == RecurrentPlan::mamba ? 0.0f : fmaf(dots[0][step][earlier], changes[earlier], known);
            read = fmaf(dots[1][step][earlier], changes[earlier], read);
        }
        changes[step] = gates[step][1] * (float(step == column) - known);
        keep(head.to_read, step, fmaf(dots[1][step][step], changes[step], read) + (step == column ? skip : 0.0f));
        decay *= step <= column ? gates[step][0] : 1.0f;
    }
#pragma unroll
    for (int step = 0; step < kChunk; ++step) {
        keep(head.to_state, step, changes[step]);
    }
    head.decays[column] = decay;
}

// Steps past a chunk's end have no key, keep the state, and add nothing.
template <RecurrentPlan::Kind kKind>
__global__ void __launch_bounds__(FoldArgs::kThreads) fold_chunks(const __grid_constant__ FoldArgs args) {
    constexpr int kHeadsAtOnce = FoldArgs::kThreads / kChunk;
    __shared__ ChunkArgs::Group tiles;
    __shared__ __align__(16) float dots[2][kChunk][kChunk], gates[kHeadsAtOnce][kChunk][2]; // keys', then queries'
    const int group = blockIdx.x, start = args.chunk_start(blockIdx.y),
              count = args.chunk_start(blockIdx.y + 1) - start;
    const size_t chunk = blockIdx.z * gridDim.y + blockIdx.y, first_token = blockIdx.z * args.steps() + start;
    pdl_wait();

    const int place = threadIdx.x % (kKeySize / 2) * 2;
    const bool is_query = threadIdx.x >= kKeySize / 2;
    const float * from = args.convolved + first_token * args.channels() +
                         (is_query ? args.first_query : args.first_key) + group * kKeySize;
    const float scale = is_query && kKind == RecurrentPlan::delta_net ? kInverseRootOfSize : 1.0f;
#pragma unroll
    for (int step = 0; step < kChunk; ++step) {
        const float * row = from + min(step, count - 1) * args.channels();
        const float factor = step < count ? scale : 0.0f;
        const uint2 pair = split_pair(row[key_place(place)] * factor, row[key_place(place + 1)] * factor);
        auto & halves = (is_query ? tiles.queries : tiles.keys).halves;
        *reinterpret_cast<uint32_t *>(&halves[0][step][place]) = pair.x;
        *reinterpret_cast<uint32_t *>(&halves[1][step][place]) = pair.y;
    }
    __syncthreads();
    if (const int warp = warp_index(); warp < 2) {
        TileSums sums;
#pragma unroll
        for (int tile = 0; tile < kKeyTiles; ++tile) {
            sums.add(load_tile<Operand::first>(warp ? tiles.queries : tiles.keys, tile),
                     load_tile<Operand::transposed>(tiles.keys, tile));
        }
        sums.each([&](float sum, int row, int column) { dots[warp][row][column] = sum; });
    } else {
        uint4 * const to = reinterpret_cast<uint4 *>(args.group_tiles + chunk * args.groups + group);
        for (int i = threadIdx.x - 64; i < int(sizeof(tiles) / sizeof(uint4)); i += FoldArgs::kThreads - 64) {
            to[i] = reinterpret_cast<const uint4 *>(&tiles)[i];
        }
    }

    const int sharers = args.heads / args.groups, step = threadIdx.x % kChunk, slot = threadIdx.x / kChunk;
#pragma unroll 1
    for (int first = 0; first < sharers; first += kHeadsAtOnce) {
        const int rank = min(first + slot, sharers - 1);
        const int head = kKind == RecurrentPlan::mamba ? group * sharers + rank : group + rank * args.groups;
        Gates<kKind> own(args, head);
        own.load(args, first_token + min(step, count - 1));
        own.store(gates[slot][step]);
        if (step >= count) {
            gates[slot][step][0] = 1.0f, gates[slot][step][1] = 0.0f;
        }
        __syncthreads();
        if (first + slot < sharers) {
            fold_head<kKind>(dots, gates[slot], kKind == RecurrentPlan::mamba ? args.skip[head] : 0.0f,
                             args.head_tiles[chunk * args.heads + head]);
        }
        __syncwarp();
    }
}

constexpr int kParts = ChunkScanArgs::kParts, kOwnTiles = kKeyTiles / kParts;

struct ScanShared {
    static constexpr int kSlots = 3;

    ChunkArgs::Group groups[kSlots];
    ChunkArgs::Head heads[kSlots];
    alignas(16) float values[kSlots][kChunk][ChunkScanArgs::kColumns + 4];
    float4 residuals[ChunkScanArgs::kWarps][2][32], reads[ChunkScanArgs::kWarps][2][32]; // each warp's part
    Transfer landed[kSlots];
};

__device__ __forceinline__ void share(const TileSums & tile, float4 (&part)[2][32]) {
    part[0][threadIdx.x % 32] = bit_cast<float4>(tile.of[0]);
    part[1][threadIdx.x % 32] = bit_cast<float4>(tile.of[1]);
}

__device__ __forceinline__ TileSums sum_of(const float4 (*parts)[2][32], int count) {
    float4 sums[2] = {parts[0][0][threadIdx.x % 32], parts[0][1][threadIdx.x % 32]};
#pragma unroll
    for (int i = 2; i < 2 * count; ++i) {
        sums[i % 2] = sums[i % 2] + parts[i / 2][i % 2][threadIdx.x % 32];
    }
    return bit_cast<TileSums>(sums);
}

// In each product, the rows are the warp's columns of the state. Of the warps that share those, the first brings the
// values, and the last writes what the queries read.
template <RecurrentPlan::Kind kKind>
__global__ void __launch_bounds__(32 * ChunkScanArgs::kWarps, 2)
    scan_chunks(const __grid_constant__ ChunkScanArgs args) {
    constexpr int kSlots = ScanShared::kSlots;
    constexpr bool kDelta = kKind == RecurrentPlan::delta_net;
    extern __shared__ __align__(16) char memory[];
    ScanShared & shared = *reinterpret_cast<ScanShared *>(memory);
    const int warp = warp_index(), sequence = blockIdx.y, chunks = args.chunks(), steps = args.steps();
    const int team = warp / kParts * kParts, part = (warp + warp / kParts) % kParts; // like parts on unlike schedulers
    const int first = blockIdx.x * ChunkScanArgs::kColumns + warp / kParts * 16, head = first / args.head_size;
    const int channels = args.channels(), columns = args.columns(),
              own_state = first * kKeySize + 16 * kOwnTiles * part;
    const float * const values = args.convolved + size_t(sequence) * steps * channels + args.first_value +
                                 blockIdx.x * ChunkScanArgs::kColumns + threadIdx.x % 8 * 4;
    float * const reads = args.read + size_t(sequence) * steps * columns + first;
    const ChunkArgs::Group * const groups =
        args.group_tiles + size_t(sequence) * chunks * args.groups + args.group_of(head);
    const ChunkArgs::Head * const heads = args.head_tiles + size_t(sequence) * chunks * args.heads + head;
    if (threadIdx.x < kSlots) {
        shared.landed[threadIdx.x].init(2);
    }
    __syncthreads();
    pdl_wait();

    const auto request = [&](int chunk) {
        if (const int slot = chunk % kSlots; chunk < chunks && warp == 1) {
            shared.landed[slot].copy_and_commit(&shared.groups[slot], groups + chunk * args.groups, sizeof(*groups));
        } else if (chunk < chunks && warp == 2) {
            shared.landed[slot].copy_and_commit(&shared.heads[slot], heads + chunk * args.heads, sizeof(*heads));
        }
        // The factors of steps past a chunk's end are zero, so any finite value will do for those.
        if (const int step = threadIdx.x / 8 - kChunk; chunk < chunks && step >= 0) {
            copy_async(&shared.values[chunk % kSlots][step][threadIdx.x % 8 * 4],
                       values + min(args.chunk_start(chunk) + step, steps - 1) * channels);
        }
        commit_copies();
    };
    request(0);
    request(1);
    TileSums state[kOwnTiles];
    const float * const source = first_state(args, sequence) + own_state;
#pragma unroll
    for (int tile = 0; tile < kOwnTiles; ++tile) {
        state[tile].each([&](float & x, int column, int i) { x = source[column * kKeySize + 16 * tile + i]; });
    }
    await_copies<1>();
    __syncthreads();

#pragma unroll 1
    for (int chunk = 0, start = 0; chunk < chunks; ++chunk) {
        const int slot = chunk % kSlots, end = args.chunk_start(chunk + 1);
        const ChunkArgs::Group & tiles = shared.groups[slot];
        const ChunkArgs::Head & factors = shared.heads[slot];
        shared.landed[slot].wait(chunk / kSlots % 2);
        TileSums known, read;
#pragma unroll
        for (int tile = 0; tile < kOwnTiles; ++tile) {
            const SplitTile held = state[tile].split();
            if constexpr (kDelta) {
                known.add(held, load_tile<Operand::transposed>(tiles.keys, kOwnTiles * part + tile));
            }
            read.add(held, load_tile<Operand::transposed>(tiles.queries, kOwnTiles * part + tile));
        }
        read.each([&](float & x, int, int step) { x *= factors.decays[step]; });
        known.each([&](float & x, int column, int step) {
            const float value = part ? 0.0f : shared.values[slot][step][warp / kParts * 16 + column];
            x = kDelta ? fmaf(x, -factors.decays[step], value) : value;
        });
        __syncthreads(); // all are done with the chunk before
        share(known, shared.residuals[team + part]);
        share(read, shared.reads[team + part]);
        await_copies<0>();
        __syncthreads();
        request(chunk + kSlots - 1);

        const SplitTile residuals = sum_of(shared.residuals + team, kDelta ? kParts : 1).split();
        TileSums changes;
        changes.add(residuals, load_tile<Operand::transposed>(factors.to_state, 0));
        const SplitTile added = changes.split();
        const float decay = factors.decays[kChunk - 1];
#pragma unroll
        for (int tile = 0; tile < kOwnTiles; ++tile) {
            // Tensor cores round towards zero, which would wear the state down if they held its sum.
            TileSums learnt;
            learnt.add(added, load_tile<Operand::step_by_step>(tiles.keys, kOwnTiles * part + tile));
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float & x = state[tile].of[i / 4][i % 4];
                x = fmaf(decay, x, learnt.of[i / 4][i % 4]);
            }
        }
        if (part == kParts - 1) {
            read = sum_of(shared.reads + team, kParts);
            read.add(residuals, load_tile<Operand::transposed>(factors.to_read, 0));
            float * const to = reads + start * columns;
            read.each([&](float x, int column, int step) {
                if (step < end - start) {
                    to[step * columns + column] = x;
                }
            });
        }
        if (const int back = steps - end; back < args.snapshots) {
            float * const to =
                args.state.out + size_t(sequence) * args.state.width + back * args.state.snapshot_stride + own_state;
#pragma unroll
            for (int tile = 0; tile < kOwnTiles; ++tile) {
                state[tile].each([&](float x, int column, int i) { to[column * kKeySize + 16 * tile + i] = x; });
            }
        }
        start = end;
    }
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const FoldArgs & args) {
    const bool mamba = args.kind == RecurrentPlan::mamba;
    launch_kernel(queue, grid, mamba ? fold_chunks<RecurrentPlan::mamba> : fold_chunks<RecurrentPlan::delta_net>, args);
}

void launch(const Queue & queue, const Grid & grid, const ChunkScanArgs & args) {
    const bool mamba = args.kind == RecurrentPlan::mamba;
    launch_with<ScanShared, ChunkScanArgs::kRoom>(
        queue, grid, mamba ? scan_chunks<RecurrentPlan::mamba> : scan_chunks<RecurrentPlan::delta_net>, args);
}

} // namespace flashrt::recurrent
