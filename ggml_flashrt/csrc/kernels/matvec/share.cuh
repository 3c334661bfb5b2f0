// What a block keeps of its share in shared memory, whether the weights are held or streamed.
//
// A kernel calls request_dense() and request_routed(), fills the input, passes a barrier, and calls run().
#pragma once

#include "kernels/matvec/input.cuh"
#include "kernels/matvec/row_sum.cuh"
#include "kernels/ptx/transfer.cuh"
#include "kernels/rows/epilogue.cuh"

namespace flashrt::one_token {

// A token's experts. Each is published as soon as it is chosen; the weights are there after the block's next barrier.
struct Route {
    Barrier chosen[kWarps];
    int32_t experts[kMaxSlots];
    float weights[kMaxSlots];
    float shared_weight;

    // One thread calls this.
    __device__ void publish(int slot, int expert) {
        experts[slot] = expert;
        chosen[slot].arrive();
    }
};

struct Header {
    Transfer transfers[kWarps][kMostStages]; // of a warp's stages, or of a slot's parts
    Route route;
    float scales[kMostParts][kMaxSlots + 1];
    alignas(16) float warp_squares[2 * kWarps];
    int amax_bits[kMaxSlots + 1];
};

static_assert(sizeof(Header) <= kHeaderBytes, "the header must fit its place");
static_assert(kMaxSlots < kWarps && kMostParts <= kMostStages,
              "each slot has a warp, and each of its parts a transfer");

class BlockShare {
public:
    __device__ __forceinline__ BlockShare(const Share & share, char * shared)
        : share_(share), shared_(shared), warp_(warp_index()) {
        if (threadIdx.x < kWarps * kMostStages) {
            header().transfers[threadIdx.x / kMostStages][threadIdx.x % kMostStages].init();
        } else if (threadIdx.x < kWarps * kMostStages + kWarps) {
            header().route.chosen[threadIdx.x % kWarps].init(1);
        }
        __syncthreads();
    }

    __device__ Header & header() const { return *reinterpret_cast<Header *>(shared_); }
    __device__ char * input() const { return shared_ + kHeaderBytes; }

    static __device__ int first_row(const Part & part) { return blockIdx.x * part.block_rows; }

    // Those that the matrix has. Not positive in a block that is left over.
    static __device__ int rows(const Part & part) { return min(part.block_rows, part.weights.rows - first_row(part)); }

    // A row's sum with its scale and bias, `kFused` or in turn. `row` counts from the block's first.
    template <bool kFused>
    __device__ __forceinline__ float result(int p, int slot, int row) const {
        const Part & part = share_.parts[p];
        const int index = part.first_sum + slot * part.block_rows + row;
        const Terms terms{header().scales[p][slot], part.weights.bias ? floats(share_.biases_offset)[index] : 0.0f};
        const float sum = floats(share_.sums_offset)[index];
        return kFused ? terms.fused(sum) : terms.in_turn(sum);
    }

protected:
    __device__ float * floats(int offset) const { return reinterpret_cast<float *>(shared_ + offset); }

    __device__ int slots() const { return share_.parts[share_.count - 1].slots; }

    // One warp asks for the scale and the biases of a matrix. They are there after finish().
    __device__ __forceinline__ void request_terms(int p, int slot, int expert) const {
        const Part & part = share_.parts[p];
        const Weights & weights = part.weights;
        const int lane = threadIdx.x % 32;
        if (lane == 0 && weights.scale) {
            copy_word_async(&header().scales[p][slot], weights.scale + expert);
        } else if (lane == 0) {
            header().scales[p][slot] = 1.0f;
        }
#pragma unroll 1
        for (int row = lane; weights.bias && row < rows(part); row += 32) {
            copy_word_async(floats(share_.biases_offset) + part.first_sum + slot * part.block_rows + row,
                            weights.bias + expert * weights.rows + first_row(part) + row);
        }
    }

    __device__ __forceinline__ void finish() const {
        commit_copies();
        await_copies<0>();
        __syncthreads();
    }

    const Share & share_;
    char * shared_;
    int warp_;
};

} // namespace flashrt::one_token
