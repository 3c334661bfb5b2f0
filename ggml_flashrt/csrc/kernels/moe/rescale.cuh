// Stock divides each routed hidden row by a factor that follows its amax. The factor is 1 unless amax is large, so a
// down kernel first takes the rows as they are, and a second pass is rare.
#pragma once

#include "kernels/matvec/input.cuh"

namespace flashrt::one_token {

// A barrier for the block. `amax` is of the values that this thread saw.
__device__ __forceinline__ bool any_rescaled(const Rescale & rescale, float amax) {
    // Doubled, since the approximate logarithm need not be monotonic at the threshold.
    return __syncthreads_or(rescale.on && rescale_factor(rescale, 2.0f * amax) != 1.0f);
}

// Finds each slot's amax, which starts as zero, and stores the divided rows in `blocks`, from `first_quad` on.
__device__ __forceinline__ void load_rescaled(const float * rows, int slots, int width, const Rescale & rescale,
                                              int * amax_bits, char * blocks, int first_quad, InputForm form) {
    const int quads = slots * width / 4;
    const auto slot = [&](int quad) { return min(4 * quad / width, slots - 1); };
    for_each_quad(rows, quads, [&](float4 value, int quad, bool) {
        atomicMax(amax_bits + slot(quad), __float_as_int(fmaxf(largest_magnitude(value), 0.0f)));
    });
    __syncthreads();
    for_each_quad(rows, quads, [&](float4 value, int quad, bool valid) {
        const float factor = rescale_factor(rescale, __int_as_float(amax_bits[slot(quad)]));
        Quad(value * reciprocal(factor), first_quad + quad, valid).store(blocks, form);
    });
    __syncthreads();
}

} // namespace flashrt::one_token
