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
          reader_(source.cache, source.sequence, source.kv_head, threadIdx.x % 8, kUnit) {}

    __device__ uint4 & piece(int row, int index) const { return rows_[row][index ^ row % 8]; }

    // A buffer that the whole warp cannot see is left as it is, unless it is `stored`.
    __device__ __forceinline__ void request(const Column & column, bool wanted = true) const {
        __syncwarp();
        if (kKind == Cells::stored ? wanted : __any_sync(kAllLanes, column.visible())) {
            copy_rows(column.visible() && !is_fresh(column) ? max(column.cell, 0) : -1);
        }
        commit_copies();
    }

    // Asks L2 for the cells of a later request.
    __device__ __forceinline__ void read_ahead(const Column & column) const {
        static_assert(kKind == Cells::stored && kCells == 8, "a lane must hold its own row's column");
        if (column.visible()) {
            const int unit = (units() - 1) * (threadIdx.x % 32 / 8) / 3; // spread from the first to the last
            reader_.read_ahead(max(column.cell, 0), (unit - int(threadIdx.x % 8)) * kUnit);
        }
    }

    // Waits for all requests but the last kLater.
    template <int kLater = 1>
    __device__ __forceinline__ void land(const Column & column) const {
        const int lane = threadIdx.x % 32;
        await_copies<kLater>();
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
    static constexpr int kPieces = kHeadSize / 8;
    static constexpr int kUnit = kKind == Cells::f16 ? 16 : head_unit_bytes(kHeadSize);

    __device__ char * bytes_of(int row) const { return reinterpret_cast<char *>(rows_[row]); }

    __device__ int units() const { return kHeadSize / 32 * cache_block_bytes(type_) / kUnit; }

    // Eight lanes take a row.
    __device__ __forceinline__ void copy_rows(int own_cell) const {
        constexpr int kMostUnits = sizeof(rows_[0]) / kUnit;
        const int unit = threadIdx.x % 8;
#pragma unroll
        for (int first = 0; first < kCells; first += 4) {
            const int row = first + threadIdx.x % 32 / 8;
            reader_.copy_or_zero<kUnit, kMostUnits>(
                kKind == Cells::f16 ? static_cast<void *>(&piece(row, unit)) : bytes_of(row) + unit * kUnit,
                __shfl_sync(kAllLanes, own_cell, row), kKind == Cells::f16 ? kMostUnits : units() - unit,
                source_.streams ? Eviction::first : Eviction::normal);
        }
    }

    __device__ bool is_fresh(const Column & column) const {
        return column.visible() && max(column.cell, 0) == source_.fresh_cell;
    }

    __device__ __forceinline__ void expand() const {
        const auto from_codes = [&](CacheType type) {
            rewrite([&](int row, int index) { return CacheCodes(type, 8 * index).piece(bytes_of(row)); });
        };
        if (type_ == GGML_TYPE_Q8_0) {
            from_codes(GGML_TYPE_Q8_0);
        } else if (type_ == GGML_TYPE_Q4_0) {
            from_codes(GGML_TYPE_Q4_0);
        } else {
            const bool narrows = type_ == GGML_TYPE_BF16 && !source_.keeps_bf16;
            rewrite([&](int row, int index) { return narrows ? bf16_to_f16(rows_[row][index]) : rows_[row][index]; });
        }
        __syncwarp();
    }

    template <typename PieceAt>
    __device__ __forceinline__ void rewrite(PieceAt piece_at) const {
        constexpr int kTurns = kCells * kPieces / 32, kTogether = kTurns < kCells / 2 ? kTurns : kCells / 2;
        const int lane = threadIdx.x % 32;
#pragma unroll 1
        for (int first = 0; first < kTurns; first += kTogether) {
            const auto row_of = [&](int i) { return first * 32 / kPieces + 32 * i / kPieces + lane / kPieces; };
            const auto index_of = [&](int i) { return 32 * i % kPieces + lane % kPieces; };
            uint4 pieces[kTogether];
#pragma unroll
            for (int i = 0; i < kTogether; ++i) {
                pieces[i] = piece_at(row_of(i), index_of(i));
            }
            __syncwarp();
#pragma unroll
            for (int i = 0; i < kTogether; ++i) {
                piece(row_of(i), index_of(i)) = pieces[i];
            }
        }
    }

    Rows & rows_;
    CellSource source_;
    CacheType type_;
    CacheReader reader_;
};

} // namespace flashrt::attention
