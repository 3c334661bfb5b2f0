// Matmul for many tokens on Hopper, with BF16 activations.
//
// The consumers decode weights into registers, as the first operand of the warpgroup MMA, while their MMAs on the
// weights before are in flight.
#pragma once

#include "kernels/matmul/wide_frame.cuh"

namespace flashrt::sm90 {

// What a lane reads of one block of its four rows. Lane 4g + t takes words t and t + 4.
template <typename F>
class RawBlock {
public:
    __device__ __forceinline__ RawBlock(const Feed<F, false> & feed, int block) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            words_[r] = F::load(feed.row(r), block % F::kSlotBlocks, threadIdx.x % 4);
        }
    }

    __device__ __forceinline__ void decode(int half, uint4 (&rows)[4]) const {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            rows[r] = words_[r].decode(half);
            pin(rows[r]);
        }
    }

private:
    decltype(F::load(nullptr, 0, 0)) words_[4];
};

template <typename F>
struct Bf16Math {
    using Format = F;
    static constexpr bool kScaled = false;
    static constexpr float kGain = F::kGain;

    template <int kColumns>
    static __device__ __forceinline__ void multiply(Sums<kColumns> & sums, Feed<F, false> & feed) {
        constexpr int kTogether = slot_blocks(kColumns);
        auto & [upper, lower] = sums.pairs;
        pin(upper);
        pin(lower);
#pragma unroll 1
        for (int left = feed.blocks; left > 0; left -= kChunkBlocks) {
            feed.weights.await_full();
            RawBlock<F> raw(feed, 0);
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
                    if ((block + 1) % F::kSlotBlocks == 0 && block + 1 < left) {
                        feed.next_weights();
                        feed.weights.await_full();
                    }
                    raw = RawBlock<F>(feed, block + 1);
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
            feed.next_weights();
            // ptxas would keep the operands of an MMA that outlasts a turn in registers throughout the kernel.
            await_mmas<0>();
            feed.inputs.release_previous();
        }
        pin(upper);
        pin(lower);
    }
};

} // namespace flashrt::sm90

namespace flashrt::batched {

template <typename F>
void launch_wide(const Queue & queue, const Grid & grid, const WideArgs & args) {
    if constexpr (F::kDecodes) {
        sm90::launch_weight_tiles<sm90::Bf16Math<F>>(queue, grid, args);
    }
}

} // namespace flashrt::batched
