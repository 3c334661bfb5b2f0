// How the one-token kernels get through their weights.
//
// Each SM has one block, whose share is a run of rows from every matrix and every chosen expert. A small share is held
// in shared memory whole (held.cuh), which takes the fewest instructions. A large one streams through (stream.cuh).
//
//   shared memory:  header | input | a sum for each row | a bias for each row | weights
#pragma once

#include "core/device.h"
#include "kernels/matvec/input.h"
#include "plan/routing.h"

namespace flashrt::one_token {

constexpr int kMostParts = 4, kMostStages = 4;
constexpr int kHeaderBytes = 1280, kJobListBytes = 256 * kWarps;

// How a streamed part's runs go round the warps from `first` on. Warp `first + lead` takes run 0.
struct Deal {
    int first = 0, warps = kWarps, lead = 0;
    int rounds = 0, left_over = 0;

    constexpr int first_run(int warp) const { return warp - first - lead + (warp - first < lead ? warps : 0); }
    constexpr int runs(int warp) const {
        return warp < first || warp >= first + warps ? 0 : rounds + (first_run(warp) < left_over);
    }
};

// One matrix, or the chosen experts of one.
struct Part {
    Weights weights;
    int slots = 0;                          // zero for a dense matrix
    int input_offset = 0, input_stride = 0; // in bytes; the stride is between slots

    // What plan_share finds:
    int block_rows = 0, first_sum = 0; // a block's sums lie slot by slot
    int lane_shift = 0;                // 1 << lane_shift lanes share a row
    int turn_units = 0;                // that stock's threads take in one turn
    int run_rows = 0;                  // that a warp takes together
    int slot_runs = 0, runs = 0;

    // For a held share:
    int offset = 0, slot_bytes = 0;
    uint32_t per_slot_runs = 0; // 2^24 / slot_runs, rounded up

    // For a streamed one, whose long rows come in slices:
    int slices = 0, slice_values = 0, slice_bytes = 0, slice_input_bytes = 0;
    Deal deal = {};
};

struct Share {
    Part parts[kMostParts]; // the dense ones first
    int count = 0, dense = 0;

    // What plan_share finds. Offsets are into shared memory.
    int sums = 0;
    int sums_offset = 0, biases_offset = 0, weights_offset = 0;
    int stages = 0, stage_bytes = 0; // zero for a held share

    // Absent weights are left out.
    void add(const Weights & weights, int slots, int input_offset, int input_stride = 0) {
        if (weights.data) {
            parts[count++] = {weights, slots, input_offset, input_stride};
            dense += !slots;
        }
    }
};

// The threads of stock's kernel for floats.
int stock_float_threads(int width);

// Shares the rows out among `sms` blocks, or a multiple of that if a block could not hold its sums.
Grid plan_share(Share & share, int input_bytes, const Device & device, int sms);

// A launch that overlaps the one before takes whatever room it finds. If some SMs are busy, the others each get two of
// its blocks, and it runs at the pace of half the GPU. That cannot happen to blocks of over half the shared memory.
Grid one_to_an_sm(Grid grid, const Device & device);

} // namespace flashrt::one_token
