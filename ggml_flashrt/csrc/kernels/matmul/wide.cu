// NVFP4 matmul for many tokens on Hopper, with BF16 activations.
//
// The consumers decode weights into registers, as the first operand of the warpgroup MMA, while their MMAs on the
// weights before are in flight.
#include "kernels/matmul/wide_frame.cuh"

namespace flashrt::batched {
namespace {

using namespace sm90;

// What a lane reads of one block of its four rows. Lane 4g + t takes words t and t + 4, in groups t / 2 and t / 2 + 2.
class RawBlock {
public:
    __device__ __forceinline__ RawBlock(const Feed<false> & feed, int block) {
        const int t = threadIdx.x % 4;
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const uint32_t * words = feed.block_words(r, block);
            scales_[r] = words[0];
            words_[0][r] = words[1 + t];
            words_[1][r] = words[5 + t];
        }
    }

    __device__ __forceinline__ void decode(int half, uint4 (&rows)[4]) const {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const Bf16Scales pair(permute(scales_[r & 2], scales_[r | 1], threadIdx.x & 2 ? 0x7531 : 0x6420));
            rows[r] = decode_word(words_[half][r], pair[r % 2 * 2 + half]);
            pin(rows[r]);
        }
    }

private:
    uint32_t scales_[4], words_[2][4];
};

struct Bf16Math {
    static constexpr bool kScaled = false;
    static constexpr float kGain = kDecodedGain;

    template <int kColumns>
    static __device__ __forceinline__ void multiply(Sums<kColumns> & sums, Feed<false> & feed) {
        constexpr int kTogether = slot_blocks(kColumns);
        auto & [upper, lower] = sums.pairs;
        pin(upper);
        pin(lower);
#pragma unroll 1
        for (int left = feed.blocks; left > 0; left -= kChunkBlocks) {
            feed.weights.await_full();
            RawBlock raw(feed, 0);
            uint64_t input;
#pragma unroll
            for (int step = 0; step < 2 * kChunkBlocks; ++step) {
                const int block = step / 2;
                const bool next_slot = step % (2 * kTogether) == 0;
                if (step % 2 == 0 && block > 0 && block >= left) {
                    break;
                }
                uint4 rows[4];
                raw.decode(step % 2, rows);
                if (step % 2 && block + 1 < kChunkBlocks) {
                    raw = RawBlock(feed, block + 1);
                }
                if (next_slot) {
                    input = describe(feed.inputs.slot());
                    feed.inputs.await_full();
                    fence_shared();
                }
                const uint64_t at = input + (block % kTogether * (kSlotValueBytes / kTogether) + step % 2 * 64) / 16;
                fence_registers();
                mma_bf16(upper, {rows[0].x, rows[1].x, rows[0].y, rows[1].y}, at);
                mma_bf16(lower, {rows[2].x, rows[3].x, rows[2].y, rows[3].y}, at);
                mma_bf16(upper, {rows[0].z, rows[1].z, rows[0].w, rows[1].w}, at + 2);
                mma_bf16(lower, {rows[2].z, rows[3].z, rows[2].w, rows[3].w}, at + 2);
                commit_mmas();
                await_mmas<1>();
                if (next_slot) {
                    if (step > 0) {
                        feed.inputs.release_previous();
                    }
                    feed.inputs.advance();
                }
            }
            feed.weights.advance();
            feed.weights.release_previous();
            // ptxas would keep the operands of an MMA that outlasts a turn in registers throughout the kernel.
            await_mmas<0>();
            feed.inputs.release_previous();
        }
        pin(upper);
        pin(lower);
    }
};

} // namespace

void wide_matmul(const Queue & queue, const MatmulArgs & args) {
    launch_nvfp4_tiles<Bf16Math>(queue, args);
}

} // namespace flashrt::batched
