// A share that streams through shared memory. The warps deal it out in jobs: a few short rows, or one slice of a long
// one. A warp has a ring of stages, and asks for its next job as soon as a stage is free, so no warp waits for another.
//
//   weights:  each warp's list of jobs | warp 0's stages | warp 1's | ...
#pragma once

#include "kernels/matvec/share.cuh"

namespace flashrt::one_token {

// A warp works out its jobs well ahead, one in each lane, so that asking for one takes few instructions.
struct alignas(16) Job {
    uint32_t offset; // from the block's first row
    uint16_t bytes, rows, values;
    uint16_t input_offset; // in 16 bytes
    int16_t first_sum;     // negative unless this slice ends its row
    uint8_t part;
    int8_t slot; // negative in a dense matrix
};

constexpr int kListedJobs = kJobListBytes / kWarps / sizeof(Job);

template <typename List>
class StreamedShare : public BlockShare {
public:
    using Formats = List;
    using BlockShare::BlockShare;

    __device__ __forceinline__ void request_dense() {
        list_jobs(0, kListedJobs);
        fill(dense_jobs_);
        if (warp_ < share_.dense) {
            request_terms(warp_, 0, 0);
        }
    }

    __device__ __forceinline__ void request_routed() {
        if (slots()) {
            header().route.chosen[slots() - 1].wait();
            fill(jobs_);
#pragma unroll 1
            for (int p = share_.dense; p < share_.count && warp_ < slots(); ++p) {
                request_terms(p, warp_, header().route.experts[warp_]);
            }
        }
    }

    __device__ __forceinline__ void run() {
#pragma unroll 1
        for (int index = 0, parity = 0, stage = 0; index < jobs_; ++index) {
            const Job job = listed(index);
            header().transfers[warp_][stage].wait(parity);
            Formats::with(share_.parts[job.part].weights.format, [&](auto format) {
                add_up<decltype(format)>(job, stage_at(stage) + (skews_ >> 4 * stage & 15));
            });
            __syncwarp();
            if (index + share_.stages < jobs_) {
                request(index + share_.stages, stage);
            }
            if (constexpr int kHalf = kListedJobs / 2; (index + 1) % kHalf == 0 && index + 1 + kHalf < jobs_) {
                list_jobs(index + 1 + kHalf, kHalf);
            }
            stage = stage + 1 == share_.stages ? 0 : stage + 1;
            parity ^= stage == 0;
        }
        finish();
    }

private:
    __device__ Job & listed(uint32_t index) const {
        return reinterpret_cast<Job *>(shared_ + share_.weights_offset)[warp_ * kListedJobs + index % kListedJobs];
    }

    __device__ char * stage_at(int stage) const {
        return shared_ + share_.weights_offset + kJobListBytes + (warp_ * share_.stages + stage) * share_.stage_bytes;
    }

    __device__ __forceinline__ void fill(int jobs) {
#pragma unroll 1
        for (; filled_ < min(share_.stages, jobs); ++filled_) {
            request(filled_, filled_);
        }
    }

    __device__ __forceinline__ void list_jobs(int first, int count) {
        const int lane = threadIdx.x % 32;
        uint32_t p = 0, index = 0, first_run = 0; // of this lane's job: in its part, and this warp's first there
        jobs_ = dense_jobs_ = 0;
#pragma unroll 1
        for (int i = 0; i < share_.count; ++i) {
            const Part & part = share_.parts[i];
            if (first + lane >= jobs_) {
                p = i, index = first + lane - jobs_, first_run = part.deal.first_run(warp_);
            }
            jobs_ += part.deal.runs(warp_) * part.slices;
            dense_jobs_ = part.slots ? dense_jobs_ : jobs_;
        }
        const Part & part = share_.parts[p];
        const uint32_t run = first_run + index / part.slices * part.deal.warps;
        const int slice = index % part.slices, slot = run / part.slot_runs, row = run % part.slot_runs * part.run_rows;
        const int rows = max(min(part.run_rows, BlockShare::rows(part) - row), 0), start = slice * part.slice_bytes;
        if (lane < count) {
            listed(first + lane) = {
                uint32_t(row * part.weights.row_bytes + start),
                uint16_t(rows * min(part.slice_bytes, part.weights.row_bytes - start)),
                uint16_t(rows),
                uint16_t(min(part.weights.width - slice * part.slice_values, part.slice_values)),
                uint16_t((part.input_offset + slot * part.input_stride + slice * part.slice_input_bytes) / 16),
                int16_t(slice + 1 == part.slices ? part.first_sum + slot * part.block_rows + row : -1),
                uint8_t(p),
                int8_t(part.slots ? slot : -1)};
        }
        __syncwarp();
    }

    // A copy starts on 16 bytes, so the job's first row may lie a few bytes into the stage.
    __device__ __forceinline__ void request(int index, int stage) {
        const Job job = listed(index);
        const Part & part = share_.parts[job.part];
        const int expert = job.slot < 0 ? 0 : header().route.experts[job.slot];
        const uint8_t * from = part.weights.row(expert, first_row(part)) + job.offset;
        const uint32_t skew = reinterpret_cast<uintptr_t>(from) % 16;
        header().transfers[warp_][stage].copy_and_commit(stage_at(stage), from - skew,
                                                         job.bytes ? skew + job.bytes : 0);
        skews_ = (skews_ & ~(15u << 4 * stage)) | skew << 4 * stage;
    }

    template <typename F>
    __device__ __forceinline__ void add_up(const Job & job, const char * stage) {
        const Part & part = share_.parts[job.part];
        const int lanes = 1 << part.lane_shift, lane = threadIdx.x & (lanes - 1);
#pragma unroll 1
        for (int first = 0; first < job.rows; first += 32 >> part.lane_shift) {
            const int row = first + (threadIdx.x % 32 >> part.lane_shift);
            const char * weights = stage + min(row, job.rows - 1) * part.weights.row_bytes;
            sum_.add_evenly<F>({weights, input() + 16 * job.input_offset, part.weights.half_sums}, job.values,
                               part.turn_units, lane, lanes);
            if (job.first_sum >= 0) {
                const float total = sum_.finish<F>(lanes, part.weights.half_sums);
                if (lane == 0 && row < job.rows) {
                    floats(share_.sums_offset)[job.first_sum + row] = total;
                }
            }
        }
    }

    int jobs_ = 0, dense_jobs_ = 0, filled_ = 0;
    uint32_t skews_ = 0; // four bits for each stage
    RowSum sum_;
};

} // namespace flashrt::one_token
