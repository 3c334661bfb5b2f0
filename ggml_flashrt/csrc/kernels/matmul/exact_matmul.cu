// Routed NVFP4 products with the bits of stock's MMQ kernel.
//
// Stock takes an integer dot product over each group of 16, times the group's scale. That is exact, and so is a BF16
// MMA of the scaled weights and the integers. It then adds two groups, and joins them to the row's sum by one FMA.
#include "kernels/matmul/exact.h"
#include "kernels/matmul/wide_frame.cuh"

namespace flashrt::exact {

using namespace sm90;

// Only Hopper's kernel uses this. In an unnamed namespace, nvcc would warn of it on every other GPU.
struct MmqMath {
    using Format = formats::nvfp4;
    static constexpr bool kScaled = true;
    static constexpr float kGain = 1.0f; // the activations' scales make up for the decoding

    // Lane 4g + t takes bytes 2t and 2t + 1 of each group. A decoded word is two pairs of one group, then of the next.
    static __device__ __forceinline__ void decode(const uint32_t * words, uint4 (&halves)[2]) {
        const int t = threadIdx.x % 4;
        // Stock reads a scale's top bit as a sign.
        const auto scales = [&](bool odd) {
            const uint32_t signs = (odd ? words[0] : words[0] << 8) & 0x80008000;
            return bit_cast<nv_bfloat162>(bit_cast<uint32_t>(Format::large_scales(words[0], odd)) | signs);
        };
        const nv_bfloat162 even = scales(false), odd = scales(true);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint32_t * first = words + 1 + 4 * half + t / 2;
            const auto own = [&](nv_bfloat162 pair) { return half ? __high2bfloat162(pair) : __low2bfloat162(pair); };
            halves[half] =
                formats::e2m1_pairs(permute(first[0], first[2], t % 2 ? 0x7362 : 0x5140), own(even), own(odd));
        }
    }

    template <int kColumns>
    static __device__ __forceinline__ void multiply_block(Sums<kColumns> & sums, const Feed<Format, true> & feed,
                                                          int block) {
        constexpr int kTogether = slot_blocks(kColumns);
        const int lane = threadIdx.x % 32, first_column = block % kTogether * (kWideGroup / kTogether);
        const char * values = feed.inputs.slot() + first_column * kRowBytes;
        const float4 * scales =
            reinterpret_cast<const float4 *>(feed.inputs.slot() + kSlotValueBytes) + first_column / 2 + lane % 4;
        uint4 rows[4][2];
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            decode(reinterpret_cast<const uint32_t *>(feed.row(r) + block % kChunkBlocks * Format::kBlockBytes),
                   rows[r]);
        }
#pragma unroll
        for (int n = 0; n < kColumns / 8; ++n) {
            if (n > 0 && n % 2 == 0 && 8 * n >= feed.columns) {
                break;
            }
            const float4 both = scales[4 * n]; // of two columns, each with two halves
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const uint4 x = load_tiles<false>(values + swizzled(lane % 8, 4 * half + lane / 8) + 8 * n * kRowBytes);
                const float steps[2] = {half ? both.y : both.x, half ? both.w : both.z};
#pragma unroll
                for (int m = 0; m < 2; ++m) {
                    const uint4 &upper = rows[2 * m][half], &lower = rows[2 * m + 1][half];
                    float first[4] = {}, second[4] = {};
                    mma_bf16(first, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
                    mma_bf16(second, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
#pragma unroll
                    for (int i = 0; i < 4; ++i) {
                        float & sum = sums.pairs[m][4 * n + i];
                        sum = fmaf(steps[i % 2], first[i] + second[i], sum);
                    }
                }
            }
        }
    }

    template <int kColumns>
    static __device__ __forceinline__ void multiply(Sums<kColumns> & sums, Feed<Format, true> & feed) {
        const auto enter = [](auto & ring, uint32_t block, uint32_t together) {
            if (block % together == 0) {
                ring.await_full();
            }
        };
        const auto leave = [&](auto & ring, uint32_t next, uint32_t together) {
            if (next % together == 0 || int(next) == feed.blocks) {
                __syncwarp(); // so that the lanes arrive together
                ring.advance();
                ring.release_previous();
            }
        };
#pragma unroll 1
        for (int block = 0; block < feed.blocks; ++block) {
            enter(feed.weights, block, kChunkBlocks);
            enter(feed.inputs, block, slot_blocks(kColumns));
            multiply_block(sums, feed, block);
            leave(feed.weights, block + 1, kChunkBlocks);
            leave(feed.inputs, block + 1, slot_blocks(kColumns));
        }
    }
};

void launch(const Queue & queue, const Grid & grid, const MatmulArgs & args) {
    launch_weight_tiles<MmqMath>(queue, grid, args);
}

} // namespace flashrt::exact
