// NVFP4: 64 values in 36 bytes. Four UE4M3 scales, then for each group of 16, bytes that hold values j and j + 8.
#pragma once

#include "kernels/formats/interface.h"
#ifdef __CUDACC__
#include "kernels/formats/e2m1.cuh"
#endif

namespace flashrt::formats {

struct nvfp4 : Defaults {
    static constexpr Format kType = GGML_TYPE_NVFP4;
    static constexpr int kBlockBytes = 36, kChunkBytes = 4 * kBlockBytes;
    static constexpr InputForm kInput = InputForm::quants_by_8;
    static constexpr int kLaneThreads = 2, kRowTiles = 4;
    static constexpr bool kSharedBytes = false;
    static constexpr float kGain = 128.0f;

#ifdef __CUDACC__
    // A NaN among four scale codes counts as zero, as in ggml.
    static __device__ __forceinline__ uint32_t zero_nans(uint32_t codes) {
        return codes & ~permute((codes & 0x7f7f7f7f) + 0x01010101, 0, 0xba98);
    }

    // Two scales, in the high bytes of the halves, divided by 256. Below the sign, an E4M3 code moved up by seven
    // bits is an F16 with an exponent bias larger by eight.
    static __device__ __forceinline__ float2 small_scales(uint32_t codes) {
        return __half22float2(bit_cast<half2>((codes >> 1 & 0x3f803f80) | (codes & 0x80008000)));
    }

    // A thread of stock's takes half a block.
    static __device__ __forceinline__ float half_dot(const Slice & slice, int unit, int half, float low_scale,
                                                     float high_scale) {
        const uint32_t * w = reinterpret_cast<const uint32_t *>(slice.weights + unit * kBlockBytes) + 1 + 4 * half;
        const Quants x(slice, unit, half);
        const float step = x.step * 128.0f; // for the small scales, and the doubled dot
        return fmaf(high_scale * step, float(e2m1_dot(w[2], w[3], x.words + 4)),
                    low_scale * step * float(e2m1_dot(w[0], w[1], x.words)));
    }

    static __device__ __forceinline__ void dot(const Slice & slice, int unit, float (&sums)[4]) {
        const uint32_t codes = zero_nans(read<uint32_t>(slice.weights + unit * kBlockBytes));
        const float2 even = small_scales(codes << 8), odd = small_scales(codes);
        sums[0] += half_dot(slice, unit, 0, even.x, odd.x);
        sums[1] += half_dot(slice, unit, 1, even.y, odd.y);
    }

    static __device__ __forceinline__ float term(const Slice & slice, int unit, int thread) {
        const uint32_t codes = zero_nans(read<uint32_t>(slice.weights + unit * kBlockBytes));
        const float2 scales = small_scales(permute(codes, 0, thread ? 0x3424 : 0x1404));
        return half_dot(slice, unit, thread, scales.x, scales.y);
    }

    // The scales of groups `odd` and `odd` + 2, without their signs, times 2^119.
    static __device__ __forceinline__ nv_bfloat162 large_scales(uint32_t codes, bool odd) {
        // Moved up by four bits, an unsigned E4M3 code is a BF16 that is too small by 2^120.
        constexpr uint32_t kNans = 0x07f007f0;
        const uint32_t bits = __funnelshift_r(codes, codes, odd ? 4 : 28) & kNans;
        const nv_bfloat162 small =
            bit_cast<nv_bfloat162>(bits & __hne2_mask(bit_cast<half2>(bits), bit_cast<half2>(kNans)));
        return __hmul2(__hmul2(small, __float2bfloat162_rn(0x1p120f)), __float2bfloat162_rn(0x1p119f));
    }

    static __device__ __forceinline__ E2m1Words load(const char * chunk, int block, int t) {
        const uint32_t * words = reinterpret_cast<const uint32_t *>(chunk + block * kBlockBytes);
        return {{words[1 + t], words[5 + t]}, large_scales(words[0], t / 2)};
    }
#endif
};

} // namespace flashrt::formats
