// Norm and quantization as a kernel of their own, for rows that other nodes read or that an output overwrites.
#include "core/launch.cuh"
#include "kernels/matvec/input.cuh"

namespace flashrt::one_token {

static __global__ void __launch_bounds__(kThreads) quantize_row(const __grid_constant__ QuantizeArgs args) {
    extern __shared__ __align__(16) char shared[];
    const SharedInput input(args.input, shared);
    pdl_begin(args.constant);
    input.fetch_norm_weight();
    pdl_wait();
    const auto store = [&](float4 value, int quad, bool valid) {
        quantize_quad(value, quad, valid, args.quantized);
        if (valid && args.normed) {
            reinterpret_cast<float4 *>(args.normed)[quad] = value;
        }
    };
    if (args.input.norm.weight) {
        input.for_each_normed(store);
    } else {
        for_each_quad(args.input.x, args.input.width / 4, store);
    }
}

void quantize(const Queue & queue, const QuantizeArgs & args) {
    launch(queue, quantize_row, 1, kThreads, args.input.shared_bytes(), args);
}

} // namespace flashrt::one_token
