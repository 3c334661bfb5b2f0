// A whole mixer for a few steps. The state is on its way to registers while the products before it still run.
#include "core/launch.cuh"
#include "kernels/recurrent/steps.cuh"

namespace flashrt::recurrent {
namespace {

constexpr int kColumns = ShortArgs::kColumns, kThreads = kColumnThreads * kColumns;

// The block's quarters first take the queries' channels, the keys', the values', and the gates.
template <RecurrentPlan::Kind kKind>
__global__ void __launch_bounds__(kThreads, 2) mix_steps(const __grid_constant__ ShortArgs args) {
    extern __shared__ __align__(16) ShortArgs::Step held[];
    __shared__ bool writes_keys;
    const int warp = warp_index(), role = warp / 4, thread = threadIdx.x % kKeySize, lane = threadIdx.x % 32;
    const int sequence = blockIdx.y, first = blockIdx.x * args.block_columns, steps = args.steps();
    const int group = args.group_of(first / args.head_size);
    const size_t first_token = sequence * steps;
    const int column = Columns<kKind>::first_in_block(), own = min(thread, args.block_columns - 1);
    const bool has_columns = 8 * warp < args.block_columns, convolves = role < 2 || (role == 2 && thread == own);
    pdl_begin(args.early);

    Columns<kKind> columns;
    if (has_columns) {
        columns = Columns<kKind>(args, sequence, first + column);
    }
    Channel channel;
    Gates<kKind> gates;
    if (convolves) {
        const int start =
            role == 2 ? args.first_value + first : (role ? args.first_key : args.first_query) + group * kKeySize;
        channel = Channel(args, sequence, start + thread);
        if (!args.gathered) {
            channel.recall(args);
        }
    } else if (role == 3) {
        gates = Gates<kKind>(args, (first + own) / args.head_size);
    }
    if (!args.read && warp == 0) {
        prefetch(args.out_norm.weight + first % args.norm_weights + 4 * lane);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        const unsigned sharers = gridDim.x / args.groups;
        const int column_in_group = first / kKeySize / args.groups * kKeySize + first % kKeySize; // of a delta net
        const int rank = kKind == RecurrentPlan::mamba ? blockIdx.x % sharers : column_in_group / args.block_columns;
        writes_keys = (args.gathered ? rank : atomicInc(args.readers + group, sharers - 1)) == sharers - 1;
    }
    __syncthreads();
    pdl_wait();

    const Slab & out_gate = args.inputs[RecurrentPlan::gate];
    const float4 * const own_gate =
        reinterpret_cast<const float4 *>(out_gate.data + (first_token + warp) * out_gate.stride + first) + lane;
    const bool finishes = !args.read && warp < steps;
    // All steps' inputs are asked for at once, each in the place of what is made of it.
    const bool takes_gate = kKind == RecurrentPlan::mamba && role == 3;
    const int place = role < 2 ? key_place(thread) : thread;
    if (convolves || takes_gate) {
        const Slab & slab = takes_gate ? out_gate : args.inputs[RecurrentPlan::mixed];
        const float * from = slab.data + first_token * slab.stride + (takes_gate ? first + own : channel.index());
#pragma unroll 1
        for (int step = 0; step < steps; ++step) {
            copy_word_async(&held[step].channels[role][place], from + step * slab.stride);
        }
    }
    commit_copies();
    if (convolves && args.gathered) {
        channel.recall(args);
    } else if (role == 3 && lane < steps) {
        gates.load(args, first_token + lane);
        gates.store(held[lane].gates[warp % 4]);
    }
    await_copies<0>();
#pragma unroll 1
    for (int step = 0; step < steps && (convolves || takes_gate); ++step) {
        float & x = held[step].channels[role][place];
        x = takes_gate ? x * sigmoid(x) : channel.convolve(x);
        if (role == 2 || (role < 2 && writes_keys)) {
            channel.remember(args, step);
        }
    }
    __syncthreads();
    if constexpr (kKind == RecurrentPlan::delta_net) {
        if (warp < 2 * steps) {
            make_unit(args, held[warp / 2].channels[warp % 2]);
        }
        __syncthreads();
    }

#pragma unroll 1
    for (int step = 0; step < steps && has_columns; ++step) {
        auto & channels = held[step].channels;
        float2 & values = *reinterpret_cast<float2 *>(channels[2] + column);
        float2 read = columns.step(channels[0], channels[1], values,
                                   *reinterpret_cast<const float2 *>(held[step].gates[column / 32]));
        if constexpr (kKind == RecurrentPlan::mamba) {
            read = {channels[3][column] * read.x, channels[3][column + 1] * read.y};
        }
        __syncwarp();
        if (lane % 8 == 0) {
            (args.read ? *reinterpret_cast<float2 *>(args.read + (first_token + step) * args.columns() + first + column)
                       : values) = read;
        }
        if (step + 1 < steps) {
            columns.remember(args, step);
        }
    }
    float4 gate{}, weight{};
    if (finishes) {
        gate = *own_gate;
        weight = reinterpret_cast<const float4 *>(args.out_norm.weight + first % args.norm_weights)[lane];
    }
    __syncthreads();
    if (has_columns) {
        columns.remember(args, steps - 1);
    }
    if (finishes) {
        const float4 x = reinterpret_cast<const float4 *>(held[warp].channels[2])[lane];
        float squares[] = {sum_of_squares(x)};
        gate = gate * float4{sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w)};
        reinterpret_cast<float4 *>(args.out + (first_token + warp) * args.columns() + first)[lane] =
            x * warp_norm_factor(squares, kColumns, args.out_norm.eps) * weight * gate;
    }
}

__device__ __forceinline__ void copy_row(float * to, const float * from, int width) {
#pragma unroll 4
    for (int quad = blockIdx.x * SaveArgs::kThreads + threadIdx.x; quad < width / 4;
         quad += SaveArgs::kBlocks * SaveArgs::kThreads) {
        reinterpret_cast<float4 *>(to)[quad] = reinterpret_cast<const float4 *>(from)[quad];
    }
}

__global__ void __launch_bounds__(SaveArgs::kThreads) save_states(const __grid_constant__ SaveArgs args) {
    pdl_wait();
    const size_t sequence = blockIdx.y, source = args.sources[sequence];
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        args.saved_sources[sequence] = source;
    }
    if (const int width = args.history.width; args.saved_history) {
        copy_row(args.saved_history + sequence * width, args.history.cache + source * width, width);
    }
    if (const float * state = args.state.cache + source * args.state.width; has_moved(args, sequence, state)) {
        copy_row(args.moved + sequence * args.state.width, state, args.state.width);
    }
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const ShortArgs & args) {
    const bool mamba = args.kind == RecurrentPlan::mamba;
    launch_kernel(queue, grid, mamba ? mix_steps<RecurrentPlan::mamba> : mix_steps<RecurrentPlan::delta_net>, args);
}

void launch(const Queue & queue, const Grid & grid, const SaveArgs & args) {
    launch_kernel(queue, grid, save_states, args);
}

} // namespace flashrt::recurrent
