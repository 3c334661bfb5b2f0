// What the two kernels for a lone query share. Block (split, group) takes one split for some heads of one KV head.
#pragma once

#include <cfloat>

#include "kernels/cluster.cuh"
#include "kernels/exact_head.cuh"
#include "kernels/lone_query.h"

namespace flashrt::one_token {

constexpr int kTileCells = Splitting::kTileCells;
constexpr float kNoScore = -FLT_MAX / 2;
constexpr float kHeadroom = 3.0f * 0.6931f; // what stock adds to the largest score

struct SplitLaunch : LoneQueryArgs {
    int group_heads;
    bool clustered; // a group's blocks join their splits themselves
};

struct HeadGroup {
    int kv_head, first, count;

    __device__ explicit HeadGroup(const SplitLaunch & args) {
        const int ratio = args.heads / args.kv_heads, groups = ceil_div(ratio, args.group_heads);
        const int in_kv_head = blockIdx.y % groups * args.group_heads;
        kv_head = blockIdx.y / groups;
        first = kv_head * ratio + in_kv_head;
        count = min(args.group_heads, ratio - in_kv_head);
    }
};

// One column of the mask, and its cell.
struct Column {
    uint16_t mask_bits = 0xfc00;
    int cell = 0;

    __device__ Column(const SplitLaunch & args, int index, bool present) {
        if (present) {
            mask_bits = __ldcg(args.mask + index);
            cell = args.rows ? __ldcg(args.rows + index) : index;
        }
    }

    __device__ float mask() const { return __half2float(__ushort_as_half(mask_bits)); }
    __device__ bool visible() const { return mask_bits != 0xfc00; }
};

// The token's own K and V heads, which are not yet in the cache, and room for RoPE.
template <int kHeadSize>
struct FreshHeads {
    uint4 halves[2][kHeadSize / 8];
    float exchange[Splitting::kMmaHeads + 2][kHeadSize];
};

// A warp's own copy of kCells cells of K or V. Lane r holds the column of row r. Hidden cells are zeros.
template <int kHeadSize, int kCells>
class CellBuffer {
public:
    static constexpr int kPieces = kHeadSize / 8;
    using Rows = uint4[kCells][kPieces];

    // `side` is 0 for K and 1 for V.
    __device__ CellBuffer(const SplitLaunch & args, int side, int kv_head, Rows & rows,
                          const FreshHeads<kHeadSize> & fresh)
        : rows_(rows), fresh_(fresh.halves[side]) {
        const KvCache & cache = side ? args.v : args.k;
        const int64_t * stored = args.unfinished.ops[1 + side].cache_rows;
        head_ = cache.data + kv_head * cache.head_stride + threadIdx.x % kPieces * 16;
        stride_ = cache.cell_stride;
        fresh_cell_ = stored ? __ldcg(stored) - args.first_rows[side] : -1;
    }

    __device__ uint4 & piece(int row, int index) const { return rows_[row][index ^ row % 8]; }

    __device__ __forceinline__ void request(const Column & column) const {
        __syncwarp();
        if (__any_sync(kAllLanes, column.visible())) {
            const int mine = column.visible() && !is_fresh(column) ? max(column.cell, 0) : -1;
#pragma unroll
            for (int first = 0; first < kCells; first += 32 / kPieces) {
                const int row = first + threadIdx.x % 32 / kPieces, cell = __shfl_sync(kAllLanes, mine, row);
                copy_or_zero_async(&piece(row, threadIdx.x % kPieces), head_ + size_t(uint32_t(max(cell, 0))) * stride_,
                                   cell >= 0);
            }
        }
        commit_copies();
    }

    // Waits for the last request but one.
    __device__ __forceinline__ void land(const Column & column) const {
        const int lane = threadIdx.x % 32;
        await_copies<1>();
        __syncwarp();
        for (uint32_t rows = __ballot_sync(kAllLanes, lane < kCells && is_fresh(column)); rows; rows &= rows - 1) {
            if (lane < kPieces) {
                piece(__ffs(rows) - 1, lane) = fresh_[lane];
            }
        }
        __syncwarp();
    }

private:
    __device__ bool is_fresh(const Column & column) const {
        return column.visible() && max(column.cell, 0) == fresh_cell_;
    }

    Rows & rows_;
    const uint4 * fresh_;
    const char * head_;
    uint32_t stride_;
    int fresh_cell_;
};

// Waits for the kernel before. Warp h then calls `keep(h, place, value)` with the group's query h, and the last two of
// the first ten warps fill in `fresh`. The block is synchronized at the end.
template <int kHeadSize, typename Keep>
__device__ __forceinline__ void take_heads(const SplitLaunch & args, const HeadGroup & group,
                                           FreshHeads<kHeadSize> & fresh, Keep keep) {
    using Head = ExactHead<kHeadSize / 32>;
    const HeadsArgs & heads = args.unfinished;
    const int warp = warp_index(), which = max(warp - Splitting::kMmaHeads + 1, 0);
    const bool has_head = which ? heads.in[0] && which < 3 : warp < group.count;
    if (!has_head) {
        pdl_wait();
    } else {
        const int index = which ? group.kv_head : group.first + warp;
        Head head(heads.ops[which]);
        head.aim(0);
        pdl_wait();
        typename Head::Values x;
        head.finish(heads.in[0] ? heads.in[which] + index * kHeadSize : args.q + index * args.q_head_stride,
                    fresh.exchange[warp], x);
#pragma unroll
        for (int j = 0; j < kHeadSize / 32; ++j) {
            if (which) {
                reinterpret_cast<half *>(fresh.halves[which - 1])[Head::place(j)] = __float2half(x[j]);
            } else {
                keep(warp, Head::place(j), x[j]);
            }
        }
        if (heads.in[0] && blockIdx.x == 0 && (!which || group.first * args.kv_heads == index * args.heads)) {
            head.store(0, index * kHeadSize, x);
        }
    }
    __syncthreads();
}

// Stock drops what would be scaled by less than exp(-20).
__device__ __forceinline__ float fade(float difference) {
    return difference >= -20.0f ? __expf(difference) : 0.0f;
}

// A warp joins 32 values of a head's parts, which lie `stride` floats apart, in the order of the form's own kernel.
template <bool kVector>
__device__ __forceinline__ float join(const float * values, const float * stats, int stride, int count) {
    const int lane = threadIdx.x % 32;
    const auto stats_of = [&](int part) {
        return part < count ? *reinterpret_cast<const float2 *>(stats + part * stride) : float2{kNoScore, 0.0f};
    };
    float top = kNoScore, value = 0.0f, total = 0.0f;
    if constexpr (kVector) {
        for (int part = lane; part < count; part += 32) {
            top = fmaxf(top, stats_of(part).x);
        }
        top = lane_max(top);
    }
#pragma unroll 1
    for (int first = 0; first < count; first += 32) {
        const float2 mine = stats_of(first + lane);
        float kept = 1.0f, gain = __expf(mine.x - top);
        if constexpr (!kVector) {
            float so_far = fmaxf(top, mine.x);
#pragma unroll
            for (int step = 1; step < 32; step *= 2) {
                so_far = fmaxf(so_far, __shfl_up_sync(kAllLanes, so_far, step));
            }
            const float before = __shfl_up_sync(kAllLanes, so_far, 1);
            kept = fade((lane ? before : top) - so_far);
            gain = fade(mine.x - so_far);
            top = __shfl_sync(kAllLanes, so_far, 31);
        }
#pragma unroll 4
        for (int i = 0; i < min(32, count - first); ++i) {
            const float part = values[(first + i) * stride + lane], sum = stats[(first + i) * stride + 1];
            const float its_gain = __shfl_sync(kAllLanes, gain, i);
            if constexpr (kVector) {
                value = fmaf(its_gain, part, value);
                total = fmaf(its_gain, sum, total);
            } else {
                const float its_kept = __shfl_sync(kAllLanes, kept, i);
                value = fmaf(its_kept, value, its_gain * part);
                total = fmaf(its_kept, total, its_gain * sum);
            }
        }
    }
    return value * reciprocal(total);
}

// Takes a block's parts to where they are joined: scratch, or in a cluster the block of split (head % splits).
template <int kHeadSize, bool kVector>
class Parts {
public:
    static constexpr int kStride = kHeadSize + 4;
    using Inbox = float[16][kStride];

    __device__ Parts(const SplitLaunch & args, const HeadGroup & group, Inbox & inbox)
        : args_(args), group_(group), inbox_(inbox) {
        if (args.clustered) {
            cluster::announce();
        }
    }

    // All threads call this before any of them stores a part.
    __device__ void open() const {
        if (args_.clustered) {
            cluster::await();
        }
    }

    // Room for the values of the group's head, then its largest score and sum.
    __device__ float * of(int head) const {
        const int splits = gridDim.x, part = kVector ? blockIdx.x : splits - 1 - blockIdx.x;
        return args_.clustered ? cluster::in_block(inbox_[head / splits * splits + part], head % splits)
                               : args_.parts + size_t((group_.first + head) * splits + part) * kStride;
    }

    // All threads call this last.
    __device__ __forceinline__ void close() const {
        if (!args_.clustered) {
            return;
        }
        cluster::publish();
        cluster::await();
        constexpr int kSlices = kHeadSize / 32;
        const int splits = gridDim.x;
        for (int item = warp_index(), head; (head = item / kSlices * splits + blockIdx.x) < group_.count;
             item += blockDim.x / 32) {
            const float * parts = inbox_[item / kSlices * splits];
            const int place = item % kSlices * 32;
            args_.out[(group_.first + head) * kHeadSize + place + threadIdx.x % 32] =
                join<kVector>(parts + place, parts + kHeadSize, kStride, splits);
        }
    }

private:
    const SplitLaunch & args_;
    const HeadGroup & group_;
    Inbox & inbox_;
};

// Launches `kernel`, and if its blocks cannot form clusters, one more that joins their parts.
void launch_splits(const Queue & queue, void (*kernel)(SplitLaunch), int threads, size_t shared_bytes,
                   const LoneQueryArgs & args, int group_heads);

} // namespace flashrt::one_token
