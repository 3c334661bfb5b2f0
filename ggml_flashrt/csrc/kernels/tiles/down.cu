// The end of a MoE layer. Each block takes one output row for each warp through every chosen expert and the shared one.
#include "core/launch.cuh"
#include "kernels/moe/rescale.cuh"
#include "kernels/tiles/totals.cuh"

namespace flashrt::tiles {

struct DownHeader {
    Transfer shared, routed;
    int amax_bits[kMaxSlots + 1];
};

static_assert(sizeof(DownHeader) <= kHeaderBytes, "the header must fit its place");

static __device__ __noinline__ void load_rescaled(const DownArgs & args, int * amax_bits, QuantBlock * input) {
    one_token::load_rescaled(args.hidden + args.shared.width, args.slots, args.routed.width, args.rescale, amax_bits,
                             reinterpret_cast<char *>(input + args.shared.blocks()), 0, TileFormat::kInput);
}

// A warp finishes kPasses times eight parts of its row: the slots, then the shared expert.
template <int kPasses>
static __global__ void __launch_bounds__(kThreads, 2) down_and_sum_tile(const __grid_constant__ DownArgs args) {
    constexpr int kParts = 32 / kRowLanes;
    extern __shared__ __align__(16) char shared[];
    DownHeader & header = *reinterpret_cast<DownHeader *>(shared);
    QuantBlock * const input = reinterpret_cast<QuantBlock *>(shared + kHeaderBytes);
    char * const weights = reinterpret_cast<char *>(input + args.blocks());
    float2 * const totals = reinterpret_cast<float2 *>(weights + kWarps * args.blocks() * kBlockBytes);
    const int warp = warp_index(), first_row = blockIdx.x * kWarps, rows = min(kWarps, args.routed.rows - first_row);
    const int shared_blocks = kWarps * args.shared.blocks(), slot_blocks = kWarps * args.routed.blocks();

    pdl_begin(args.constant);
    if (warp == 0) {
        if (threadIdx.x < 2) {
            (threadIdx.x ? header.routed : header.shared).init(threadIdx.x ? args.slots : 1);
        }
        if (threadIdx.x <= kMaxSlots) {
            header.amax_bits[threadIdx.x] = 0;
        }
        __syncwarp();
        if (args.shared.data && rows > 0) {
            header.shared.copy(weights, args.shared.row(0, first_row), rows * args.shared.row_bytes);
        }
        header.shared.commit();
    }
    // Which input block each weight block meets. It waits in the place of that block's totals.
    for (int block = threadIdx.x; block < kWarps * args.blocks(); block += kThreads) {
        const uint32_t routed = block - shared_blocks;
        totals[block].x =
            __int_as_float(block < shared_blocks ? block % args.shared.blocks()
                                                 : args.shared.blocks() + routed / slot_blocks * args.routed.blocks() +
                                                       routed % args.routed.blocks());
    }
    __syncthreads();
    pdl_wait();

    const int expert = args.chosen[min(warp, args.slots - 1)].expert;
    Slot parts[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        const int part = pass * kParts + threadIdx.x % 32 / kRowLanes;
        parts[pass] = args.chosen[min(part, args.slots)];
    }
    const float residual = warp < rows && args.merge.residual ? args.merge.residual[first_row + warp] : 0.0f;
    float amax = 0.0f;
    one_token::for_each_quad(
        args.hidden, args.blocks() * kBlockValues / 4,
        [&](float4 value, int quad, bool valid) {
            one_token::Quad(value, quad, valid).store(reinterpret_cast<char *>(input), TileFormat::kInput);
            amax = fmaxf(amax, largest_magnitude(value));
        },
        [&] {
            if (warp < args.slots) {
                if (rows > 0) {
                    header.routed.copy(weights + (shared_blocks + warp * slot_blocks) * kBlockBytes,
                                       args.routed.row(expert, first_row), rows * args.routed.row_bytes);
                }
                header.routed.commit();
            }
        });
    const bool rescaled = one_token::any_rescaled(args.rescale, amax);
    if (rescaled) {
        load_rescaled(args, header.amax_bits, input);
    }
    header.shared.wait();
    header.routed.wait();
#pragma unroll 1
    for (int block = threadIdx.x; block < kWarps * args.blocks(); block += kThreads) {
        totals[block] = block_totals(weights, block, input[__float_as_int(totals[block].x)]);
    }
    __syncthreads();

    float total = -0.0f; // adding it changes no bit of the first product
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
        const int part = pass * kParts + threadIdx.x % 32 / kRowLanes;
        const int blocks = part < args.slots ? args.routed.blocks() : part == args.slots ? args.shared.blocks() : 0;
        const float sum =
            row_sum(totals + (part < args.slots ? shared_blocks + part * slot_blocks : 0) + warp * blocks, blocks);
        float value = fmaf(sum, parts[pass].scale, 0.0f) * parts[pass].gate;
        if (rescaled && part < args.slots) {
            value *= rescale_factor(args.rescale, __int_as_float(header.amax_bits[part]));
        }
#pragma unroll
        for (int i = 0; i < kParts; ++i) {
            const float added = fmaf(__shfl_sync(kAllLanes, value, i * kRowLanes),
                                     __shfl_sync(kAllLanes, parts[pass].weight, i * kRowLanes), total);
            total = pass * kParts + i < args.parts() ? added : total;
        }
    }
    if (warp < rows && threadIdx.x % 32 == 0) {
        args.merge.out[first_row + warp] = apply(args.merge, total, residual);
    }
}

void launch(const Queue & queue, const Grid & grid, const DownArgs & args) {
    launch_kernel(queue, grid, args.parts() <= 32 / kRowLanes ? down_and_sum_tile<1> : down_and_sum_tile<2>, args);
}

} // namespace flashrt::tiles
