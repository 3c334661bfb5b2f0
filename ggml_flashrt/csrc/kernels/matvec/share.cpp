#include "kernels/matvec/share.h"

#include <algorithm>
#include <climits>
#include <numeric>

namespace flashrt::one_token {
namespace {

constexpr int kStockThreads = 128, kMostFloatThreads = 256;
constexpr int kMostSums = 2048;
constexpr int kSlack = 32; // a copy starts and ends on 16 bytes, and a format may read one word too far

int copies(const Part & part) {
    return std::max(part.slots, 1);
}

// Returns the number of blocks.
int share_rows(Share & share, int sms) {
    for (int blocks = sms;; blocks += sms) {
        share.sums = 0;
        for (int i = 0; i < share.count; ++i) {
            Part & part = share.parts[i];
            part.block_rows = ceil_div(part.weights.rows, blocks);
            part.first_sum = share.sums;
            share.sums += copies(part) * part.block_rows;
        }
        if (share.sums <= kMostSums) {
            return blocks;
        }
    }
}

void follow_stock_threads(Part & part) {
    const formats::Geometry format = formats::geometry(part.weights.format);
    const bool floats = format.input == InputForm::floats;
    const int units = part.weights.width / format.lane_values;
    part.turn_units = (floats ? stock_float_threads(part.weights.width) : kStockThreads) / format.lane_threads;
    part.lane_shift = floats || units > 16 ? 5 : units > 8 ? 4 : 3;
}

// A warp works on 32 >> lane_shift rows at once, and a run has `steps` times as many.
void cut_into_runs(Part & part, int steps) {
    part.run_rows = steps * (32 >> part.lane_shift);
    part.slot_runs = ceil_div(part.block_rows, part.run_rows);
    part.runs = copies(part) * part.slot_runs;
}

// Returns the bytes of shared memory, or zero if they would exceed `limit`.
int hold(Share & share, int limit) {
    int64_t end = share.weights_offset;
    for (Part * part = share.parts; part != share.parts + share.count; ++part) {
        const int64_t row_bytes = part->weights.row_bytes;
        cut_into_runs(*part, 1);
        part->offset = end;
        const int64_t slot_bytes = round_up(part->slot_runs * part->run_rows * row_bytes, 16) + kSlack;
        part->slot_bytes = slot_bytes;
        part->per_slot_runs = part->slots > 1 ? ceil_div(1 << 24, part->slot_runs) : 0;
        end += copies(*part) * slot_bytes;
        if (end > limit || (part->slots && part->weights.rows * row_bytes % 16)) { // all experts must be aligned alike
            return 0;
        }
    }
    return end;
}

// Returns the bytes of a job, which are within `liked` unless one turn of stock's threads needs more.
int cut_into_jobs(Part & part, int liked) {
    const Weights & weights = part.weights;
    const formats::Geometry format = formats::geometry(weights.format);
    const int turn_values = part.turn_units * format.lane_values, turn_bytes = turn_values * format.chunk_bytes / 256;
    const int turns = ceil_div(weights.width, turn_values);
    const int slices = weights.row_bytes <= liked ? 1 : ceil_div(turns, std::max(liked / turn_bytes, 1));
    const int slice_turns = ceil_div(turns, slices);
    part.slices = ceil_div(turns, slice_turns);
    part.slice_values = slice_turns * turn_values;
    part.slice_bytes = std::min(slice_turns * turn_bytes, weights.row_bytes);
    part.slice_input_bytes = input_bytes(format.input, part.slice_values);

    // Short rows come several at a time, but not so many that warps go without.
    cut_into_runs(part, 1);
    const int most = std::min(ceil_div(part.runs, kWarps), part.slot_runs);
    cut_into_runs(part, std::clamp(liked / (part.run_rows * weights.row_bytes), 1, most));
    return std::min(part.run_rows, part.block_rows) * part.slice_bytes;
}

// The warps take the runs of all parts in turn, but each run of `apart_from` slices or more has a warp to itself.
// Returns the most jobs that a warp has.
int deal(Share & share, int apart_from) {
    Part * const end = share.parts + share.count;
    int taken = 0, lead = 0;
    for (Part * part = share.parts; part != end; ++part) {
        if (part->slices >= apart_from) {
            part->deal = {taken, part->runs, 0, 1};
            taken += part->runs;
        }
    }
    if (taken >= kWarps) {
        return INT_MAX;
    }
    for (Part * part = share.parts; part != end; ++part) {
        if (const int warps = kWarps - taken; part->slices < apart_from) {
            part->deal = {taken, warps, lead, part->runs / warps, part->runs % warps};
            lead = (lead + part->runs) % warps;
        }
    }
    int most = 0;
    for (int warp = 0; warp < kWarps; ++warp) {
        const auto add = [&](int jobs, const Part & part) { return jobs + part.deal.runs(warp) * part.slices; };
        most = std::max(most, std::accumulate(share.parts, end, 0, add));
    }
    return most;
}

// Returns the bytes of shared memory, or zero if not even one stage fits.
int stream(Share & share, const Device & device) {
    Part * const end = share.parts + share.count;
    int64_t weight_bytes = 0;
    for (Part * part = share.parts; part != end; ++part) {
        weight_bytes += int64_t(copies(*part)) * part->block_rows * part->weights.row_bytes;
    }
    const Tuning & tuning = device.tuning;
    const Tuning::Ring ring = weight_bytes < tuning.long_block_bytes ? tuning.short_ring : tuning.long_ring;
    const int start = share.weights_offset + kJobListBytes, limit = device.shared_bytes;
    const int liked = (std::min(ring.shared_bytes, limit) - start) / kWarps; // for a warp
    int slices = 1;
    for (Part * part = share.parts; part != end; ++part) {
        // A job costs instructions, so one stage of whole rows is quicker than two of slices.
        const int row_bytes = part->weights.row_bytes, half = std::min(ring.job_bytes, liked / 2 - kSlack);
        const bool whole = row_bytes <= std::min(ring.job_bytes, liked - kSlack);
        const int job_bytes = cut_into_jobs(*part, whole ? std::max(row_bytes, half) : half);
        share.stage_bytes = std::max<int>(share.stage_bytes, round_up(job_bytes, 16) + kSlack);
        slices = std::max(slices, part->slices);
    }
    // A few long rows among short ones, as of a small F32 matrix, would make their warps the last to finish.
    const int jobs = deal(share, deal(share, slices) < deal(share, INT_MAX) ? slices : INT_MAX);
    share.stages = std::min(
        {std::clamp(liked / share.stage_bytes, 2, kMostStages), jobs, (limit - start) / (kWarps * share.stage_bytes)});
    return share.stages < 1 ? 0 : start + kWarps * share.stages * share.stage_bytes;
}

} // namespace

// It takes the smallest block that needs the fewest turns over the row's pairs.
int stock_float_threads(int width) {
    return round_up(ceil_div(width / 2, ceil_div(width / 2, kMostFloatThreads)), 32);
}

Grid plan_share(Share & share, int input_bytes, const Device & device, int sms) {
    Part * const end = share.parts + share.count;
    const int blocks = share_rows(share, sms), sum_bytes = round_up(share.sums * sizeof(float), 16);
    const bool biased = std::any_of(share.parts, end, [](const Part & part) { return part.weights.bias; });
    std::for_each(share.parts, end, follow_stock_threads);
    share.sums_offset = kHeaderBytes + input_bytes;
    share.biases_offset = share.sums_offset + sum_bytes;
    share.weights_offset = share.biases_offset + biased * sum_bytes;
    share.stages = share.stage_bytes = 0;
    const int held = hold(share, std::min<int>(device.tuning.held_bytes, device.shared_bytes));
    const size_t bytes = held ? held : stream(share, device);
    return bytes ? Grid{{blocks}, kThreads, bytes}
                 : refuse("the input row and a few weights do not fit in shared memory");
}

Grid one_to_an_sm(Grid grid, const Device & device) {
    grid.shared_bytes = std::max(grid.shared_bytes, device.shared_bytes / 2 + 1024);
    return grid;
}

} // namespace flashrt::one_token
