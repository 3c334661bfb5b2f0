// How a warp gets a cache of any type into shared memory.
#pragma once

#include "kernels/attention/cache_types.cuh"

namespace flashrt::attention {

// One column of the mask, and its cell.
struct Column {
    uint16_t mask_bits = 0xfc00;
    int cell = 0;

    Column() = default;

    // Of a lone query.
    __device__ Column(const AttentionPlan & args, int index, bool present) {
        if (present) {
            mask_bits = __ldcg(args.mask + index);
            cell = args.rows ? __ldcg(args.rows + index) : index;
        }
    }

    __device__ float mask() const { return __half2float(__ushort_as_half(mask_bits)); }
    __device__ bool visible() const { return mask_bits != 0xfc00; }
};

// What a buffer makes of the cache.
enum class Cells {
    f16,      // pieces of eight values, from an F16 cache
    expanded, // the same from any type. A cell lands as it is stored, and is then rewritten in place
    stored,   // a quantized cache as it is, with rows that spread the banks
};

template <Cells kKind, int kHeadSize, int kCells>
using CellRows = uint4[kCells][kKind == Cells::stored ? kHeadSize / 16 + 1 : kHeadSize / 8];

// Where a buffer's cells come from.
struct CellSource {
    const KvCache & cache;
    int sequence, kv_head;
    bool streams = false, keeps_bf16 = false;
    const uint4 * fresh = nullptr; // stands for a cell that is not yet in the cache
    int fresh_cell = -1;
};

// A warp's own copy of kCells cells of K or V. Lane r holds the column of row r. Hidden cells are zeros.
template <Cells kKind, int kHeadSize, int kCells>
class CellBuffer {
public:
    using Rows = CellRows<kKind, kHeadSize, kCells>;

    __device__ CellBuffer(const CellSource & source, Rows & rows)
        : rows_(rows), source_(source), type_(source.cache.type),
          reader_(source.cache, source.sequence, source.kv_head, first_unit(), kUnit) {}

    __device__ uint4 & piece(int row, int index) const { return rows_[row][index ^ row % 8]; }

    // A buffer that the whole warp cannot see is left as it is, unless it is `stored`.
    __device__ __forceinline__ void request(const Column & column, bool wanted = true) const {
        __syncwarp();
        if (kKind == Cells::stored ? wanted : __any_sync(kAllLanes, column.visible())) {
            const int cell = column.visible() && !is_fresh(column) ? max(column.cell, 0) : -1;
            const Eviction eviction = source_.streams ? Eviction::first : Eviction::normal;
            if constexpr (kKind == Cells::stored) {
                copy_eight_rows_at_once(cell, eviction);
            } else {
                copy_row_by_row(cell, eviction);
            }
        }
        commit_copies();
    }

    // Asks L2 for the cells of a later request.
    __device__ __forceinline__ void read_ahead(const Column & column) const {
        static_assert(kKind == Cells::stored && kCells == 8, "a lane must hold its own row's column");
        if (column.visible()) {
            const int unit = (units() - 1) * first_unit() / 3; // spread from the first to the last
            reader_.read_ahead(max(column.cell, 0), (unit - first_unit()) * kUnit);
        }
    }

    // Waits for the last request but one.
    __device__ __forceinline__ void land(const Column & column) const {
        const int lane = threadIdx.x % 32;
        await_copies<1>();
        __syncwarp();
        for (uint32_t rows = __ballot_sync(kAllLanes, lane < kCells && is_fresh(column)); rows; rows &= rows - 1) {
            const int row = __ffs(rows) - 1;
#pragma unroll
            for (int index = lane; index < int(std::extent_v<Rows, 1>); index += 32) {
                (kKind == Cells::f16 ? piece(row, index) : rows_[row][index]) = source_.fresh[index];
            }
        }
        __syncwarp();
        if constexpr (kKind == Cells::expanded) {
            if (__any_sync(kAllLanes, column.visible())) {
                expand();
            }
        }
    }

private:
    static constexpr int kPieces = kHeadSize / 8, kRowLanes = kPieces < 32 ? kPieces : 32;
    static constexpr int kUnit = kKind == Cells::f16 ? 16 : head_unit_bytes(kHeadSize);

    __device__ char * bytes_of(int row) const { return reinterpret_cast<char *>(rows_[row]); }

    __device__ int units() const { return kHeadSize / 32 * cache_block_bytes(type_) / kUnit; }

    // Where a lane starts in a row, in units.
    static __device__ int first_unit() {
        return kKind == Cells::stored ? threadIdx.x % 32 / 8
                                      : threadIdx.x % (kKind == Cells::f16 ? kRowLanes : 32);
    }

    // Every eighth lane takes the same row.
    __device__ __forceinline__ void copy_eight_rows_at_once(int own_cell, Eviction eviction) const {
#pragma unroll
        for (int first = 0; first < kCells; first += 8) {
            const int row = first + threadIdx.x % 8;
            const int cell = kCells == 8 ? own_cell : __shfl_sync(kAllLanes, own_cell, row);
            char * const to = bytes_of(row) + first_unit() * kUnit;
#pragma unroll
            for (int further = 0; further * kUnit < int(sizeof(rows_[0])); further += 4) {
                if (first_unit() + further < units()) {
                    reader_.copy_or_zero<kUnit>(to + further * kUnit, cell, eviction, further);
                }
            }
        }
    }

    __device__ __forceinline__ void copy_row_by_row(int own_cell, Eviction eviction) const {
        const int lane = threadIdx.x % 32;
#pragma unroll(kKind == Cells::f16 ? kCells : 8)
        for (int first = 0; first < kCells; first += kKind == Cells::f16 ? 32 / kRowLanes : 1) {
            const int row = first + (kKind == Cells::f16 ? lane / kRowLanes : 0);
            const int cell = __shfl_sync(kAllLanes, own_cell, row);
#pragma unroll
            for (int further = 0; further < kPieces; further += 32) {
                if constexpr (kKind == Cells::f16) {
                    reader_.copy_or_zero(&piece(row, first_unit() + further), cell, eviction, further);
                } else if (lane + further < units()) {
                    reader_.copy_or_zero<kUnit>(bytes_of(row) + (lane + further) * kUnit, cell, eviction, further);
                }
            }
        }
    }

    __device__ bool is_fresh(const Column & column) const {
        return column.visible() && max(column.cell, 0) == source_.fresh_cell;
    }

    __device__ __forceinline__ void expand() const {
        constexpr int kTurns = kCells * kPieces / 32, kTogether = kTurns < 4 ? kTurns : 4;
        const int lane = threadIdx.x % 32;
        const bool narrows = type_ == GGML_TYPE_BF16 && !source_.keeps_bf16;
#pragma unroll 1
        for (int first = 0; first < kTurns; first += kTogether) {
            const auto row_of = [&](int i) { return first * 32 / kPieces + (32 * i + lane) / kPieces; };
            const auto index_of = [&](int i) { return (32 * i + lane) % kPieces; };
            uint4 pieces[kTogether];
            if (cache_block_bytes(type_) < 64) {
#pragma unroll
                for (int i = 0; i < kTogether; ++i) {
                    pieces[i] = CacheCodes(type_, 8 * index_of(i)).piece(bytes_of(row_of(i)));
                }
            } else {
#pragma unroll
                for (int i = 0; i < kTogether; ++i) {
                    pieces[i] = rows_[row_of(i)][index_of(i)];
                    pieces[i] = narrows ? bf16_to_f16(pieces[i]) : pieces[i];
                }
            }
            __syncwarp();
#pragma unroll
            for (int i = 0; i < kTogether; ++i) {
                piece(row_of(i), index_of(i)) = pieces[i];
            }
        }
        __syncwarp();
    }

    Rows & rows_;
    CellSource source_;
    CacheType type_;
    CacheReader reader_;
};

} // namespace flashrt::attention
