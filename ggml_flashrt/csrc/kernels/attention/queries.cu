// A few queries of each sequence, on any cache. A block reads one split of one KV head once, for all of its rows.
#include "core/launch.cuh"
#include "kernels/attention/attention.h"
#include "kernels/attention/warp_sums.cuh"

namespace flashrt::attention {
namespace {

constexpr int kCells = QueriesArgs::kTileCells / kCellWarps, kMostQueries = QueriesArgs::kMostQueries;

template <int kHeadSize, int kBuffers = 2>
struct Shared : MmaShared<kHeadSize, kCells, QueriesArgs::most_rows(kHeadSize), kBuffers> {
    half masks[kCellWarps][kMostQueries][kCells];
};

// A block's rows are a run of queries, each with a group of heads.
struct Rows {
    const QueriesArgs & args;
    int run = blockIdx.x % args.runs, group = blockIdx.x / args.runs;
    int kv_head = group / args.passes, first_query = run * args.run_queries;
    int ratio = args.heads / args.kv_heads, in_group = group % args.passes * args.group_heads;
    int heads = min(args.group_heads, ratio - in_group), queries = min(args.run_queries, args.queries - first_query);
    int count = heads * queries, per_heads = ceil_div(1 << 16, heads);

    __device__ int query(int row) const { return min(row, count - 1) * per_heads >> 16; }
    __device__ int head(int row) const { return kv_head * ratio + in_group + min(row, count - 1) - query(row) * heads; }
};

// One column's cell, and its mask for every other query. Each half of a warp has all of a tile's columns.
struct Masks {
    uint16_t bits[kMostQueries / 2];
    int cell;

    __device__ __forceinline__ Masks(const Rows & rows, int index, bool present) {
        const QueriesArgs & args = rows.args;
        const uint16_t * mask = args.mask + blockIdx.z * args.mask_stride + index;
#pragma unroll
        for (int i = 0; i < kMostQueries / 2; ++i) {
            const int query = 2 * i + threadIdx.x / 16 % 2;
            bits[i] = present && query < rows.queries
                          ? __ldcg(mask + (rows.first_query + query) * args.mask_query_stride)
                          : Column().mask_bits;
        }
        cell = present ? cell_of(args, blockIdx.z, index) : 0;
    }

    // Visible if any query sees it.
    __device__ __forceinline__ Column column() const {
        Column joint;
        int seen = 0;
#pragma unroll
        for (uint16_t mask : bits) {
            seen |= mask ^ joint.mask_bits;
        }
        joint.mask_bits = seen | __shfl_xor_sync(kAllLanes, seen, 16) ? 0 : joint.mask_bits;
        joint.cell = cell;
        return joint;
    }
};

template <Cells kKind, int kHeadSize, int kBuffers = 2>
__global__ void __launch_bounds__(32 * kCellWarps, 2) attend_queries(const __grid_constant__ QueriesArgs args) {
    constexpr int kRows = QueriesArgs::most_rows(kHeadSize);
    extern __shared__ __align__(16) char memory[];
    auto & shared = *reinterpret_cast<Shared<kHeadSize, kBuffers> *>(memory);
    const int warp = warp_index(), lane = threadIdx.x % 32, sequence = blockIdx.z;
    const int start = blockIdx.y * args.split_cells, end = min(start + args.split_cells, args.cells);
    const Rows rows{args};
    const auto masks_at = [&](int first) { return Masks(rows, first + kCells * warp + lane % kCells, first < end); };
    const CellBuffer<kKind, kHeadSize, kCells> keys({args.k, sequence, rows.kv_head}, shared.warps[warp].cells[0]),
        values({args.v, sequence, rows.kv_head}, shared.warps[warp].cells[kBuffers - 1]);
    pdl_begin(args.mask_is_input && !args.rows);
    Masks masks = masks_at(start), next = masks_at(start + QueriesArgs::kTileCells);
    Column column = masks.column();
    pdl_wait();
    keys.request(column);
    kBuffers == 1 ? commit_copies() : values.request(column);

    const int tiles = ceil_div(rows.count, 8);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
        float x[2][kHeadSize / 32];
#pragma unroll
        for (int i = 0; i < kHeadSize / 16; ++i) {
            const int row = 8 * tile + 2 * warp + i % 2;
            x[i % 2][i / 2] = args.q[sequence * args.q_sequence_stride + rows.head(row) * args.q_head_stride +
                                     (rows.first_query + rows.query(row)) * args.q_query_stride + i / 2 * 32 + lane];
        }
#pragma unroll
        for (int i = 0; i < kHeadSize / 16; ++i) {
            shared.template keep_query<true>(8 * tile + 2 * warp + i % 2, i / 2 * 32 + lane, x[i % 2][i / 2],
                                             args.scale);
        }
    }
    __syncthreads();

    WarpSums<kHeadSize, kCells, kRows, true, kBuffers> sums(shared, tiles);
#pragma unroll 1
    for (int first = start; first < end; first += QueriesArgs::kTileCells) {
        const Masks later = masks_at(first + 2 * QueriesArgs::kTileCells);
        const bool visible = __any_sync(kAllLanes, column.visible());
#pragma unroll
        for (int i = 0; i < kMostQueries / 2; ++i) {
            shared.masks[warp][2 * i + lane / 16][lane % 16] = __ushort_as_half(masks.bits[i]);
        }
        keys.land(column);
        if (visible) {
            sums.weigh(keys, args.cap, [&](int cell, int row) {
                return float2{shared.masks[warp][rows.query(row)][cell], shared.masks[warp][rows.query(row + 1)][cell]};
            });
        }
        const Column following = next.column();
        refill<kBuffers>(keys, following, values, column);
        values.land(column);
        if (visible) {
            sums.add(values);
        }
        refill<kBuffers>(values, following, keys, following);
        column = following;
        masks = next;
        next = later;
    }
    sums.finish();
    __syncthreads();

#pragma unroll 2
    for (int row = warp; row < rows.count; row += kCellWarps) {
        const size_t token = sequence * args.queries + rows.first_query + rows.query(row);
        const size_t partial = (token * args.heads + rows.head(row)) * args.splits + blockIdx.y;
        shared.join_warps(row, [&](int index, float value) {
            (index < kHeadSize ? args.partial_out[partial * kHeadSize + index]
                               : args.partial_stats[2 * partial + index - kHeadSize]) = value;
        });
    }
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const QueriesArgs & args) {
    with_head_size(args.head_size, [&](auto size) {
        if constexpr (size > 256) {
            if (QueriesArgs::room(size) > queue.device.shared_bytes) {
                return launch_with<Shared<size, 1>, kSharedBytes>(queue, grid, attend_queries<Cells::expanded, size, 1>,
                                                                  args);
            }
        }
        const auto kernel = args.reads_f16() ? attend_queries<Cells::f16, size> : attend_queries<Cells::expanded, size>;
        launch_with<Shared<size>, QueriesArgs::room(size)>(queue, grid, kernel, args);
    });
}

} // namespace flashrt::attention
