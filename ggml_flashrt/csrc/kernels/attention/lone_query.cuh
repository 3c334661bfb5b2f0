// What the kernels for a lone query share.
#pragma once

#include "kernels/attention/cells.cuh"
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

// The token's own K and V heads in their cache's type, which are not yet in the cache.
template <int kHeadSize>
using FreshHeads = uint4[2][kHeadSize / 8];

// `side` is 0 for K and 1 for V.
template <int kPieces>
__device__ __forceinline__ CellSource source_of(const LoneQueryArgs & args, int side, const HeadGroup & group,
                                                const uint4 (&fresh)[2][kPieces]) {
    const int64_t * stored = args.unfinished.ops[1 + side].cache_rows;
    return {side ? args.v : args.k,
            0,
            group.kv_head,
            args.streams,
            args.splitting.form == Splitting::vector_bf16,
            fresh[side],
            stored ? int(__ldcg(stored) - args.first_rows[side]) : -1};
}

// Warp h takes the group's query h. The last two of the first ten warps take K and V, if they are unfinished.
template <int kHeadSize, bool kPlain>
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
        in_ = unfinished ? unfinished + index * head_.input_stride() : args.q + index * args.q_head_stride;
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
            if (which_) {
                head_.store(fresh[which_ - 1], 0, x);
            } else {
#pragma unroll
                for (int j = 0; j < kHeadSize / 32; ++j) {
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
    using Head = ExactHead<kHeadSize / 32, kPlain>;

    int warp_, which_, column_;
    Head head_;
    bool busy_, stores_;
    const float * in_;
};

void launch_vectors(const Queue & queue, const Grid & grid, const LoneQueryArgs & args);
void launch_quants(const Queue & queue, const Grid & grid, const LoneQueryArgs & args);
void launch_mmas(const Queue & queue, const Grid & grid, const LoneQueryArgs & args);

} // namespace flashrt::attention
