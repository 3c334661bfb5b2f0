// F32. Batches stay with stock, since BF16 would lose most of its bits.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/pieces.cuh"
#endif

namespace flashrt::formats {

struct f32 : FloatDefaults {
    static constexpr Format kType = GGML_TYPE_F32;
    static constexpr int kChunkBytes = 1024;
    static constexpr bool kDecodes = false;

#ifdef __CUDACC__
    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        const float4 * quads = reinterpret_cast<const float4 *>(slice.weights) + 2 * unit;
        const float4 first = quads[0], second = quads[1];
        const float2 pairs[] = {{first.x, first.y}, {first.z, first.w}, {second.x, second.y}, {second.z, second.w}};
        add_pairs(slice, unit, sums, [&](int j) { return pairs[j]; });
    }
#endif
};

} // namespace flashrt::formats
