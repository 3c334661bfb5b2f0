// What the two kernels for a lone query share.
#pragma once

#include "kernels/attention/lone_query.h"
#include "kernels/attention/softmax.cuh"
#include "kernels/rows/exact_head.cuh"

namespace flashrt::attention {

constexpr int kTileCells = Splitting::kTileCells;

struct HeadGroup {
    int kv_head, first, count;

    __device__ explicit HeadGroup(const LoneQueryArgs & args)
        : kv_head(blockIdx.z), first(kv_head * args.ratio + blockIdx.y * args.group_heads),
          count(min(args.group_heads, args.ratio - int(blockIdx.y) * args.group_heads)) {}
};

// One column of the mask, and its cell.
struct Column {
    uint16_t mask_bits = 0xfc00;
    int cell = 0;

    __device__ Column(const LoneQueryArgs & args, int index, bool present) {
        if (present) {
            mask_bits = __ldcg(args.mask + index);
            cell = args.rows ? __ldcg(args.rows + index) : index;
        }
    }

    __device__ float mask() const { return __half2float(__ushort_as_half(mask_bits)); }
    __device__ bool visible() const { return mask_bits != 0xfc00; }
};

// The token's own K and V heads, which are not yet in the cache.
template <int kHeadSize>
using FreshHeads = uint4[2][kHeadSize / 8];

template <int kHeadSize, int kCells>
using CellRows = uint4[kCells][kHeadSize / 8];

// A warp's own copy of kCells cells of K or V. Lane r holds the column of row r. Hidden cells are zeros.
template <typename Cache, int kHeadSize, int kCells>
class CellBuffer {
public:
    static constexpr int kPieces = kHeadSize / 8;
    using Rows = CellRows<kHeadSize, kCells>;

    // `side` is 0 for K and 1 for V.
    __device__ CellBuffer(const LoneQueryArgs & args, int side, int kv_head, Rows & rows,
                          const FreshHeads<kHeadSize> & fresh)
        : rows_(rows), fresh_(fresh[side]), streams_(args.streams),
          reader_(side ? args.v : args.k, 0, kv_head, threadIdx.x % kPieces) {
        const int64_t * stored = args.unfinished.ops[1 + side].cache_rows;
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
                reader_.copy_or_zero(&piece(row, threadIdx.x % kPieces), cell,
                                     streams_ ? Eviction::first : Eviction::normal);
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
    const bool & streams_;
    typename Cache::Reader reader_;
    int fresh_cell_;
};

// Warp h takes the group's query h. The last two of the first ten warps take K and V, if they are unfinished.
template <int kHeadSize>
class HeadTaker {
public:
    __device__ __forceinline__ HeadTaker(const LoneQueryArgs & args, const HeadGroup & group)
        : warp_(warp_index()), which_(min(max(warp_ - Splitting::kMmaHeads + 1, 0), 2)),
          head_(args.unfinished.ops[which_]) {
        const float * unfinished = args.unfinished.in[which_];
        const int index = which_ ? group.kv_head : group.first + warp_;
        busy_ = which_ ? unfinished && warp_ < Splitting::kMmaHeads + 2 : warp_ < group.count;
        stores_ = unfinished && blockIdx.x == 0 && (!which_ || blockIdx.y == 0);
        column_ = index * kHeadSize;
        in_ = unfinished ? unfinished + column_ : args.q + index * args.q_head_stride;
        head_.locate(0);
    }

    // Waits for the kernel before, calls `keep(h, place, value)` with the queries, fills in `fresh`, and synchronizes.
    template <typename Keep>
    __device__ __forceinline__ void take(FreshHeads<kHeadSize> & fresh, Keep keep) {
        typename Head::Values x;
        if (busy_) {
            head_.aim(0);
            pdl_wait();
            head_.finish(in_, x);
#pragma unroll
            for (int j = 0; j < kHeadSize / 32; ++j) {
                if (which_) {
                    reinterpret_cast<half *>(fresh[which_ - 1])[Head::place(j)] = __float2half(x[j]);
                } else {
                    keep(warp_, Head::place(j), x[j]);
                }
            }
        } else {
            pdl_wait();
        }
        __syncthreads();
        if (busy_ && stores_) {
            head_.store(column_, x);
        }
    }

private:
    using Head = ExactHead<kHeadSize / 32>;

    int warp_, which_, column_;
    Head head_;
    bool busy_, stores_;
    const float * in_;
};

void launch_vectors(const Queue & queue, const Grid & grid, const LoneQueryArgs & args);
void launch_mmas(const Queue & queue, const Grid & grid, const LoneQueryArgs & args);

} // namespace flashrt::attention
