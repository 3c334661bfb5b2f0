// A share that fits in shared memory. It comes as one copy for each matrix, and the warps take its rows in turn.
//
// These kernels are bound by the instructions that all warps run, so single warps do all the asking.
#pragma once

#include "kernels/matvec/share.cuh"

namespace flashrt::one_token {

template <typename List>
class HeldShare : public BlockShare {
public:
    using Formats = List;
    using BlockShare::BlockShare;

    __device__ __forceinline__ void request_dense() const {
        if (warp_ < share_.dense) {
            request(warp_, 0, 0);
        }
    }

    // The first part starts while later experts are being chosen, and the second waits so that it lands after it.
    __device__ __forceinline__ void request_routed() const {
        Route & route = header().route;
        if (warp_ < slots()) {
#pragma unroll 1
            for (int p = share_.dense; p < share_.count; ++p) {
                route.chosen[p == share_.dense ? warp_ : slots() - 1].wait();
                request(p, warp_, uniform(route.experts[warp_]));
            }
        }
    }

    __device__ __forceinline__ void run() const {
        int run = warp_;
#pragma unroll 1
        for (int p = 0; p < share_.count; run -= share_.parts[p++].runs) {
            if (run < share_.parts[p].runs) {
                Formats::with(share_.parts[p].weights.format, [&](auto format) { add_up<decltype(format)>(p, run); });
            }
        }
        finish();
    }

private:
    // A copy starts on 16 bytes, so the first row may lie a few bytes into its place.
    static __device__ uint32_t skew(const Part & part) {
        return uint32_t(first_row(part)) * part.weights.row_bytes % 16;
    }

    __device__ __forceinline__ void request(int p, int slot, int expert) const {
        const Part & part = share_.parts[p];
        header().transfers[slot][p].copy_and_commit(
            shared_ + part.offset + slot * part.slot_bytes, part.weights.row(expert, first_row(part)) - skew(part),
            rows(part) > 0 ? skew(part) + rows(part) * part.weights.row_bytes : 0);
        request_terms(p, slot, expert);
    }

    // Rows past the matrix's end are summed from whatever lies in their place, and never read.
    template <typename F>
    __device__ __forceinline__ void add_up(int p, int & run) const {
        const Part & part = share_.parts[p];
        const int lanes = 1 << part.lane_shift, lane = threadIdx.x & (lanes - 1);
        const char * const weights = shared_ + part.offset + skew(part);
#pragma unroll 1
        for (; run < part.runs; run += kWarps) {
            const int slot = run * part.per_slot_runs >> 24;
            const int row = (run - slot * part.slot_runs) * part.run_rows + (threadIdx.x % 32 >> part.lane_shift);
            const formats::Slice slice{weights + slot * part.slot_bytes + row * part.weights.row_bytes,
                                       input() + part.input_offset + slot * part.input_stride, part.weights.half_sums};
            RowSum sum;
            header().transfers[slot][p].wait();
            sum.add<F>(slice, part.weights.width, part.turn_units, lane);
            const float total = sum.finish<F>(lanes, part.weights.half_sums);
            if (lane == 0 && row < part.block_rows) {
                floats(share_.sums_offset)[part.first_sum + slot * part.block_rows + row] = total;
            }
        }
    }
};

} // namespace flashrt::one_token
