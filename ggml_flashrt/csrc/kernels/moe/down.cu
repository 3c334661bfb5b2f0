// The end of a MoE layer. Each block takes a few output rows through every chosen expert and the shared one.
//
// The GLU kernel has waited for the logits before it lets this one start, so all weights are asked for while it runs.
#include "core/launch.cuh"
#include "kernels/matvec/blocks.cuh"
#include "kernels/moe/rescale.cuh"
#include "kernels/moe/route.cuh"

namespace flashrt::one_token {

static __device__ __noinline__ void load_rescaled(const DownArgs & args, int * amax_bits, char * input) {
    load_rescaled(args.hidden + args.shared.width, args.route.gating.slots, args.routed.width, args.rescale, amax_bits,
                  input + args.routed_base, args.shared.width / 4, args.routed_form);
}

template <typename Block>
static __global__ void __launch_bounds__(kThreads, 2) down_and_sum(const __grid_constant__ DownArgs args) {
    using Formats = typename Block::Formats;
    extern __shared__ __align__(16) char shared[];
    const int slots = args.route.gating.slots, routed = args.share.dense, lane = threadIdx.x % 32, warp = warp_index();
    Block block(args.share, shared);
    Header & header = block.header();
    pdl_begin(args.route.logits);
    block.request_dense();
    if (warp == kWarps - 1) {
        if (lane <= kMaxSlots) {
            header.amax_bits[lane] = 0;
        }
        find_route<true>(args.route, header.route);
    }
    block.request_routed();
    const int first_row = Block::first_row(args.share.parts[0]), rows = Block::rows(args.share.parts[0]);
    pdl_wait();

    const auto residual_of = [&](int row) {
        return args.merge.residual && row < rows ? args.merge.residual[first_row + row] : 0.0f;
    };
    float residual = residual_of(warp);
    float amax = 0.0f;
    for_each_quad(args.hidden, (args.shared.width + slots * args.routed.width) / 4,
                  [&](float4 value, int quad, bool valid) {
                      const bool is_shared = 4 * quad < args.shared.width;
                      const InputForm form = Formats::kOneInput ? Formats::kInput
                                             : is_shared        ? args.shared_form
                                                                : args.routed_form;
                      Quad(value, quad, valid).store(block.input() + (is_shared ? 0 : args.routed_base), form);
                      amax = fmaxf(amax, largest_magnitude(value));
                  });
    const bool rescaled = any_rescaled(args.rescale, amax);
    if (rescaled) {
        load_rescaled(args, header.amax_bits, block.input());
    }
    block.run();

    // A warp takes a row, with a lane for each slot and then one for the shared expert.
    const bool is_slot = lane < slots;
#pragma unroll 1
    for (int row = warp; row < rows; row += kWarps) {
        const float next_residual = residual_of(row + kWarps);
        float value = block.template result<false>(is_slot ? routed : 0, is_slot ? lane : 0, row);
        if (rescaled && is_slot) {
            value *= rescale_factor(args.rescale, __int_as_float(header.amax_bits[lane]));
        }
        float total = -0.0f; // adding it changes no bit of the first product
#pragma unroll 2
        for (int slot = 0; slot < slots; ++slot) {
            total = fmaf(__shfl_sync(kAllLanes, value, slot), header.route.weights[slot], total);
        }
        if (lane == slots) {
            total = routed ? total + value * header.route.shared_weight : total;
            args.merge.out[first_row + row] = apply(args.merge, total, residual);
        }
        residual = next_residual;
    }
}

void launch(const Queue & queue, const Grid & grid, const DownArgs & args) {
    with_block(args.share,
               [&](auto block) { launch_kernel(queue, grid, down_and_sum<typename decltype(block)::Type>, args); });
}

} // namespace flashrt::one_token
