// Stock's amax rescale and its quantization for MMQ. A warp takes a row.
#include <cuda_bf16.h>

#include "core/launch.cuh"
#include "kernels/formats/nvfp4.h"
#include "kernels/matmul/exact.h"
#include "kernels/rows/stock_math.cuh"

namespace flashrt::exact {

constexpr int kRowWarps = QuantizeArgs::kWarps;

static __global__ void __launch_bounds__(32 * kRowWarps) quantize_rows(const __grid_constant__ QuantizeArgs args) {
    const size_t row = blockIdx.x * kRowWarps + warp_index(), start = row * batched::staged_width(args.width);
    const int lane = threadIdx.x % 32, quads = args.width / 4;
    pdl_wait();
    if (row >= args.rows) {
        return;
    }
    const auto load = [&](int quad) {
        return quad < quads ? reinterpret_cast<const float4 *>(args.x)[row * quads + quad] : float4{};
    };
    float factor = 1.0f;
    if (args.rescale.on) {
        float amax = 0.0f;
#pragma unroll 4
        for (int quad = lane; quad < quads; quad += 32) {
            amax = fmaxf(amax, largest_magnitude(load(quad)));
        }
        factor = rescale_factor(args.rescale, lane_max(amax));
        if (lane == 0) {
            args.factors[row] = factor;
        }
    }
#pragma unroll 4
    for (int quad = lane; quad - lane < quads; quad += 32) {
        const float4 x = load(quad) * reciprocal(factor);
        const float inverse = 127.0f * reciprocal(lane_max<8>(largest_magnitude(x)));
        const auto round = [&](float value) { return float(int(roundf(value * inverse))); };
        if (quad < quads) {
            reinterpret_cast<uint2 *>(args.values + start)[quad] = {
                bit_cast<uint32_t>(__floats2bfloat162_rn(round(x.x), round(x.y))),
                bit_cast<uint32_t>(__floats2bfloat162_rn(round(x.z), round(x.w)))};
            if (quad % 8 == 0) {
                args.scales[start / 32 + quad / 8] = reciprocal(inverse) * formats::nvfp4::kGain;
            }
        }
    }
}

void launch(const Queue & queue, const Grid & grid, const QuantizeArgs & args) {
    launch_kernel(queue, grid, quantize_rows, args);
}

} // namespace flashrt::exact
