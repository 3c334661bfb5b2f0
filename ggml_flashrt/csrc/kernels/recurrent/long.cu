// A mixer for many steps: the convolution of all tokens at once, then the state's walk through them.
#include "core/launch.cuh"
#include "kernels/recurrent/steps.cuh"

namespace flashrt::recurrent {
namespace {

constexpr int kChunk = ConvolveArgs::kChunk, kColumns = ScanArgs::kColumns, kScanThreads = kColumnThreads * kColumns;

// The first chunk reads the old history, so it also writes the new one.
__global__ void __launch_bounds__(kKeySize) convolve_steps(const __grid_constant__ ConvolveArgs args) {
    __shared__ __align__(16) float rows[kChunk][kKeySize];
    const int sequence = blockIdx.z, steps = args.steps(), start = blockIdx.y * kChunk, first = blockIdx.x * kKeySize;
    const int count = min(kChunk, steps - start);
    const bool is_key = first < args.first_value || first >= args.first_value + args.columns();
    pdl_wait();
    Channel channel(args, sequence, first + threadIdx.x);
    float inputs[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
        inputs[i] = i < count ? channel.input(args, start + i) : 0.0f;
    }
    if (start) {
#pragma unroll
        for (int back = kTaps - 1; back > 0; --back) {
            channel.shift(channel.input(args, start - back));
        }
    } else {
        channel.recall(args);
        Channel later = channel;
        for (int step = max(steps - args.snapshots - (kTaps - 2), 0); step < steps; ++step) {
            later.shift(later.input(args, step));
            later.remember(args, step);
        }
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
        rows[i][is_key ? key_place(threadIdx.x) : threadIdx.x] = channel.convolve(inputs[i]);
    }
    __syncthreads();
    for (int i = warp_index(); i < count; i += kKeySize / 32) {
        if (is_key && args.kind == RecurrentPlan::delta_net) {
            make_unit(args, rows[i]);
            __syncwarp();
        }
        reinterpret_cast<float4 *>(args.convolved + size_t(sequence * steps + start + i) * args.channels() +
                                   first)[threadIdx.x % 32] = reinterpret_cast<float4 *>(rows[i])[threadIdx.x % 32];
    }
}

struct Chunk {
    float queries[kChunk][kKeySize], keys[kChunk][kKeySize], values[kChunk][kColumns], gates[kChunk][2];
};

template <RecurrentPlan::Kind kKind>
__global__ void __launch_bounds__(kScanThreads) scan_steps(const __grid_constant__ ScanArgs args) {
    __shared__ __align__(16) Chunk chunks[2];
    const int sequence = blockIdx.y, steps = args.steps(), first = blockIdx.x * kColumns, head = first / args.head_size;
    const int column = Columns<kKind>::first_in_block(), group = args.group_of(head) * kKeySize;
    const size_t first_token = sequence * steps;
    pdl_wait();
    Columns<kKind> columns(args, sequence, first + column);
    Gates<kKind> gates(args, head);

    // Eight threads ask for a token.
    static_assert(kScanThreads == 8 * kChunk && kColumns == 32, "so they take its values in one turn");
    const auto request = [&](int start) {
        Chunk & chunk = chunks[start / kChunk % 2];
        const int i = threadIdx.x / 8, place = threadIdx.x % 8 * 4;
        const size_t token = first_token + min(start + i, steps - 1);
        const float * row = args.convolved + token * args.channels() + place;
#pragma unroll
        for (int further = 0; further < kKeySize; further += 32) {
            copy_async(chunk.queries[i] + place + further, row + args.first_query + group + further);
            copy_async(chunk.keys[i] + place + further, row + args.first_key + group + further);
        }
        copy_async(chunk.values[i] + place, row + args.first_value + first);
        commit_copies();
        gates.load(args, token);
    };
    request(0);
    float * read = args.read + first_token * args.columns() + first + column;
#pragma unroll 1
    for (int start = 0; start < steps; start += kChunk) {
        Chunk & chunk = chunks[start / kChunk % 2];
        if (threadIdx.x % 8 == 0) {
            gates.store(chunk.gates[threadIdx.x / 8]);
        }
        await_copies<0>();
        __syncthreads();
        if (start + kChunk < steps) {
            request(start + kChunk);
        }
        const auto take = [&](int i) {
            const float2 found =
                columns.step(chunk.queries[i], chunk.keys[i], *reinterpret_cast<float2 *>(chunk.values[i] + column),
                             *reinterpret_cast<float2 *>(chunk.gates[i]));
            if (threadIdx.x % 8 == 0) {
                *reinterpret_cast<float2 *>(read) = found;
            }
            read += args.columns();
        };
        // Unrolled, one token's reading runs under the next one's update.
        if (start + kChunk <= steps - args.snapshots) {
#pragma unroll 8
            for (int i = 0; i < kChunk; ++i) {
                take(i);
            }
        } else {
#pragma unroll 1
            for (int i = 0; i < min(kChunk, steps - start); ++i) {
                take(i);
                columns.remember(args, start + i);
            }
        }
    }
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const ConvolveArgs & args) {
    launch_kernel(queue, grid, convolve_steps, args);
}

void launch(const Queue & queue, const Grid & grid, const ScanArgs & args) {
    const bool mamba = args.kind == RecurrentPlan::mamba;
    launch_kernel(queue, grid, mamba ? scan_steps<RecurrentPlan::mamba> : scan_steps<RecurrentPlan::delta_net>, args);
}

} // namespace flashrt::recurrent
