// The end of a MoE layer. Each block takes a tile of output rows through every chosen expert and the shared one.
#include "core/launch.cuh"
#include "kernels/q8_input.cuh"
#include "kernels/row_stream.cuh"

namespace flashrt::one_token {

constexpr int kTileRows = MoeDownArgs::kTileRows;

struct DownState {
    float sums[kMaxSlots + 1][kTileRows]; // the shared expert's come last
    int amax_bits[kMaxSlots + 1];
    float scales[kMaxSlots + 1];
    float weights[kMaxSlots + 1];
};

static_assert(sizeof(DownState) <= 2048, "MoeDownArgs::shared_bytes leaves 2 KiB for this");

// One warp sums 32 / kLanes rows of a tile, from `first_row`.
template <int kLanes>
static __device__ __forceinline__ void sum_rows(const char * tile, int row_blocks, int first_row, const Q8Block * input,
                                                float * sums) {
    const int row = first_row + threadIdx.x % 32 / kLanes;
    const int segments = kLanes == 8 ? 1 : ceil_div(row_blocks, kSegmentBlocks);
    RowSum sum;
    SegmentOrder order;
    do {
        const int block = order.segment * kSegmentBlocks + threadIdx.x % kLanes;
        if (block < row_blocks) {
            sum.add(tile + (row * row_blocks + block) * kBlockBytes, input[block]);
        }
        if (order.ends_warp(segments)) {
            sum.end_warp();
        }
    } while (order.advance(segments));
    const float total = sum.finish<kLanes>();
    if (threadIdx.x % kLanes == 0) {
        sums[row] = total;
    }
}

// Stock divides each routed row by a factor that follows its amax. The factor is 1 unless amax is large, so the
// first pass quantizes the rows as they are, and this pass is rare.
static __device__ __noinline__ void requantize_rescaled(const MoeDownArgs & args, DownState & state, Q8Block * input) {
    const float * routed = args.hidden + args.shared.width;
    const int quads = args.slots * args.routed.width / 4;
    const auto slot = [&](int quad) { return min(4 * quad / args.routed.width, args.slots - 1); };
    for_each_quad(routed, quads, [&](float4 value, int quad, bool) {
        atomicMax(&state.amax_bits[slot(quad)], __float_as_int(fmaxf(largest_magnitude(value), 0.0f)));
    });
    __syncthreads();
    for_each_quad(routed, quads, [&](float4 value, int quad, bool valid) {
        const float factor = rescale_factor(args.rescale, __int_as_float(state.amax_bits[slot(quad)]));
        quantize_quad(value * reciprocal(factor), quad, valid, input + args.shared.blocks());
    });
    __syncthreads();
}

template <int kLanes>
static __global__ void __launch_bounds__(kThreads, 2) moe_down_tile(const __grid_constant__ MoeDownArgs args) {
    extern __shared__ __align__(16) char shared[];
    DownState & state = *reinterpret_cast<DownState *>(shared);
    Q8Block * input = reinterpret_cast<Q8Block *>(shared + sizeof(DownState));
    char * shared_tile = reinterpret_cast<char *>(input + args.blocks());
    char * routed_tiles = shared_tile + kTileRows * args.shared.row_bytes();
    const int first_row = blockIdx.x * kTileRows;
    const int rows = min(kTileRows, args.routed.rows - first_row);
    const int tile_bytes = kTileRows * args.routed.row_bytes();
    const int warp = warp_index();
    const int thread = threadIdx.x;

    pdl_begin(args.constant);
    copy_async(shared_tile, row_of(args.shared, 0, first_row), rows * args.shared.row_bytes(), thread, kThreads);
    const float shared_scale = args.shared.scale ? *args.shared.scale : 1.0f;
    if (thread <= kMaxSlots) {
        state.amax_bits[thread] = 0;
    }
    pdl_wait();

    // Two warps load each expert's tile.
    const int slot = warp % (kWarps / 2);
    const int expert = slot < args.slots ? args.route->ids[slot] : 0;
    const int mine = thread < args.slots ? args.route->ids[thread] : 0;
    const float weight = thread < args.slots ? args.route->weights[thread] : 0.0f;
    const float residual = thread < rows && args.merge.residual ? args.merge.residual[first_row + thread] : 0.0f;
    float scale = 1.0f;
    float amax = 0.0f;
    for_each_quad(
        args.hidden, args.blocks() * kBlockValues / 4,
        [&](float4 value, int quad, bool valid) {
            quantize_quad(value, quad, valid, input);
            amax = fmaxf(amax, largest_magnitude(value));
        },
        [&] {
            for (int s = slot; s < args.slots; s += kWarps / 2) {
                copy_async(routed_tiles + s * tile_bytes,
                           row_of(args.routed, s == slot ? expert : args.route->ids[s], first_row),
                           rows * args.routed.row_bytes(), warp / (kWarps / 2) * 32 + thread % 32, 64);
            }
            scale = thread < args.slots && args.routed.scale ? args.routed.scale[mine] : 1.0f;
        });
    commit_copies();
    // Doubled, since the approximate logarithm need not be monotonic at the threshold.
    const bool large = args.rescale.on && rescale_factor(args.rescale, 2.0f * amax) != 1.0f;
    await_copies<0>();
    const bool rescaled = __syncthreads_or(large);
    if (rescaled) {
        requantize_rescaled(args, state, input);
    }

    constexpr int kTasksPerSlot = kTileRows * kLanes / 32;
    const int routed_tasks = args.slots * kTasksPerSlot;
    for (int task = warp; task < routed_tasks + (args.shared.data ? kTileRows / 2 : 0); task += kWarps) {
        if (task < routed_tasks) {
            const int s = task / kTasksPerSlot;
            sum_rows<kLanes>(routed_tiles + s * tile_bytes, args.routed.blocks(), task % kTasksPerSlot * (32 / kLanes),
                             input + args.shared.blocks() + s * args.routed.blocks(), state.sums[s]);
        } else {
            sum_rows<16>(shared_tile, args.shared.blocks(), (task - routed_tasks) * 2, input, state.sums[kMaxSlots]);
        }
    }
    if (thread < args.slots) {
        state.scales[thread] = scale;
        state.weights[thread] = weight;
    }
    __syncthreads();

    if (thread < rows) {
        float total = 0.0f;
#pragma unroll 4
        for (int s = 0; s < args.slots; ++s) {
            float part = fmaf(state.sums[s][thread], state.scales[s], 0.0f);
            if (rescaled) {
                part *= rescale_factor(args.rescale, __int_as_float(state.amax_bits[s]));
            }
            total = s == 0 ? part * state.weights[0] : fmaf(part, state.weights[s], total);
        }
        if (args.shared.data) {
            total += fmaf(state.sums[kMaxSlots][thread], shared_scale, 0.0f);
        }
        args.merge.out[first_row + thread] = apply(args.merge, total, residual);
    }
}

void moe_down(const Queue & queue, const MoeDownArgs & args) {
    launch(queue, args.routed.blocks() <= 8 ? moe_down_tile<8> : moe_down_tile<16>,
           ceil_div(args.routed.rows, kTileRows), kThreads, args.shared_bytes(), args);
}

} // namespace flashrt::one_token
