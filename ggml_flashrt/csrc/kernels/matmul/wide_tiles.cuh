// What the wide matmuls share: how a launch is cut into tiles, the rings that feed them, and their epilogue.
//
// A block has a producer warpgroup and two consumers. A consumer's lane holds four of a tile's rows: two that lie two
// apart, then the two between and after them, or for a GLU the same two of up.
#pragma once

#include "kernels/matmul/wide.h"
#include "kernels/moe/groups.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/rows/epilogue.cuh"

namespace flashrt::sm90 {

using batched::Groups;
using batched::kWideGroup;
using batched::Product;

constexpr int kTileRows = batched::WideTiling::kTileRows, kColumnStep = batched::WideTiling::kColumnStep;
constexpr int kTileThreads = batched::WideTiling::kThreads, kMostTiles = batched::WideTiling::kMostTiles;
constexpr int kConsumerWarps = 2 * kGroupThreads / 32;
constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;

struct Tile {
    int16_t product, expert;
    int16_t columns, row_tile;
    int32_t first_column; // a token, or a place among the expert's pairs
};

struct TileTables {
    int owners[kConsumerWarps][kWideGroup]; // each warp's own list of the tokens or pairs in its tile's columns
    Tile tiles[kMostTiles];
};

// Which of four neighbouring rows a consumer's lanes hold as their row `r`.
constexpr int row_of_four(bool glu, int consumer, int r) {
    return (glu ? consumer : r / 2) + r % 2 * 2;
}

struct Tiling : batched::WideTiling {
    // All threads fill in this block's tiles, and get their number. The groups are read past L1, which only the PDL
    // wait refreshes.
    __device__ __forceinline__ int list(TileTables & tables) const {
        Tile * const tiles = tables.tiles;
        static_assert(kMostTiles <= kTileThreads, "a thread finds one tile");
        if (threadIdx.x < kMostTiles) {
            tiles[threadIdx.x] = find(threadIdx.x * gridDim.x + blockIdx.x);
        }
        return uniform(__syncthreads_count(threadIdx.x < kMostTiles && tiles[threadIdx.x].columns));
    }

    // The columns that a tile's MMAs span.
    __device__ __forceinline__ int span(const Tile & tile) const {
        return products[tile.product].pairs_per_row ? int(round_up(tile.columns, kColumnStep)) : dense_columns;
    }

    // The token or pair in a tile's column.
    __device__ __forceinline__ int owner(const Tile & tile, int column) const {
        const int place = tile.first_column + min(column, tile.columns - 1);
        return products[tile.product].pairs_per_row ? groups.members[size_t(tile.expert) * groups.pairs + place]
                                                    : place;
    }

private:
    // A tile with no columns if the launch has fewer.
    __device__ __forceinline__ Tile find(int index) const {
        for (int16_t which = 0; which < 3; ++which) {
            const Product & product = products[which];
            const int rows = row_tiles(product);
            const int columns = product.pairs_per_row && rows ? __ldcg(groups.counts + groups.experts)
                                                              : ceil_div(tokens, dense_columns);
            if (index >= rows * columns) {
                index -= rows * columns;
            } else if (product.pairs_per_row) {
                const Groups::Head head = batched::load_head(groups, index / rows);
                const int left = __ldcg(groups.counts + head.expert) - head.first;
                return {which, int16_t(head.expert), int16_t(min(left, kWideGroup)), int16_t(index % rows), head.first};
            } else {
                const int first = index % columns * dense_columns;
                return {which, 0, int16_t(min(tokens - first, dense_columns)), int16_t(index / columns), first};
            }
        }
        return {};
    }
};

// Slots in shared memory that producers fill and consumers empty, in turn. One lane gives a slot back for its warp. If
// lanes themselves read what lanes have copied, racecheck accepts that only with `kEachLane`.
template <int kSlots, int kSlotBytes, bool kEachLane = false>
struct Ring {
    static constexpr int kBytes = kSlots * kSlotBytes;

    struct Barriers {
        Barrier full[kSlots], empty[kSlots];

        __device__ void init(int producers) {
            if (threadIdx.x < kSlots) {
                full[threadIdx.x].init(producers);
                empty[threadIdx.x].init(kConsumerWarps * (kEachLane ? 32 : 1));
                fence_shared();
            }
        }
    };

    char * slots;
    Barriers & barriers;
    int place = 0;
    uint32_t parity = 0;

    __device__ char * slot() const { return slots + place * kSlotBytes; }
    __device__ Barrier & full() const { return barriers.full[place]; }
    __device__ void await_empty() const { barriers.empty[place].wait(parity ^ 1); }
    __device__ void await_full() const { full().wait(parity); }

    __device__ void advance() {
        place = place + 1 == kSlots ? 0 : place + 1;
        parity ^= place == 0;
    }

    // Each consumer warp gives back the slot that it last advanced from.
    __device__ void release_previous() const {
        if (kEachLane || elected()) {
            barriers.empty[place ? place - 1 : kSlots - 1].arrive();
        }
    }
};

// The lane's rows 0 and 1, then 2 and 3, as two MMAs leave them.
template <int kColumns>
struct Sums {
    float pairs[2][kColumns / 2] = {};
};

// Calls `use` with zeroed sums for `span` columns. Each span has an epilogue of its own: if their sums met again,
// ptxas would run the MMAs one at a time.
template <int kColumns = kColumnStep, typename Use>
__device__ __forceinline__ void with_sums(int span, Use use) {
    if (kColumns == kWideGroup || span == kColumns) {
        use(Sums<kColumns>());
    } else if constexpr (kColumns < kWideGroup) {
        with_sums<kColumns + kColumnStep>(span, use);
    }
}

// Made before a tile's MMAs, so that its loads have landed when they end.
class TileEpilogue {
public:
    // `gains` are what the sums are too small by: the matrix's, then up's.
    __device__ __forceinline__ TileEpilogue(const Tiling & tiling, const Tile & tile, float2 gains, TileTables & tables)
        : product_(tiling.products[tile.product]), table_(tables.owners[threadIdx.x / 32 - 4]) {
        const bool glu = product_.up.data;
        const int place = (threadIdx.x - kGroupThreads) / 4;
        row_ = tile.row_tile * Tiling::output_rows(product_) + (glu ? place % 32 * 4 + place / 32 : place * 4);
        const bool present = row_ < product_.matrix.rows;
        columns_ = present ? tile.columns - threadIdx.x % 4 * 2 : 0;
#pragma unroll
        for (int i = 0; i < kWideGroup / 32; ++i) {
            owners_[i] = tiling.owner(tile, 32 * i + threadIdx.x % 32);
        }
#pragma unroll
        for (int r = 0; r < 4; ++r) {
            const bool up = glu && r >= 2;
            const Weights & matrix = up ? product_.up : product_.matrix;
            const int row = row_ + row_of_four(glu, 0, r);
            scales_[r / 2] = (up ? gains.y : gains.x) * Terms::scale_of(matrix, tile.expert);
            biases_[r] = present ? Terms::bias_of(matrix, tile.expert, row) : 0.0f;
        }
    }

    __device__ int row() const { return row_; }

    // Calls `stage(owner, odd, values)` with an activation's values of row() + odd and two rows on, or else merges.
    template <int kColumns, typename Stage>
    __device__ __forceinline__ void store(const Sums<kColumns> & sums, Stage stage) const {
        constexpr int kLaneColumns = kColumns / 4;
        __syncwarp();
#pragma unroll
        for (int i = 0; 32 * i < kColumns; ++i) {
            table_[32 * i + threadIdx.x % 32] = owners_[i];
        }
        __syncwarp();
        const Merge merge = product_.merge;
        const uint32_t rows = product_.matrix.rows;
        const auto at = [&](auto * base, uint32_t owner) { return base + row_ + size_t(owner) * rows; };
        const auto finished = [&](int i) {
            const auto row = [&](int r) {
                return Terms{scales_[r / 2], biases_[r]}.fused(sums.pairs[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2]);
            };
            return float4{row(0), row(2), row(1), row(3)};
        };
        const Activator activate(product_.activation);
        if (product_.up.data) {
            float2 hidden[kLaneColumns];
#pragma unroll
            for (int i = 0; i < kLaneColumns; ++i) {
                const float4 x = finished(i);
                hidden[i] = {activate(x.x, x.y), activate(x.z, x.w)};
            }
            visit(0, kLaneColumns, [&](int i, int owner) { stage(owner, 0, hidden[i]); });
            if (merge.out) {
                visit(0, kLaneColumns, [&](int i, int owner) {
                    at(merge.out, owner)[0] = hidden[i].x;
                    at(merge.out, owner)[2] = hidden[i].y;
                });
            }
        } else if (merge.residual) {
            // Residuals load first, and several together, since the output may be their memory.
            const Affine affine = merge.scaled ? merge.affine : Affine{1.0f, -0.0f};
            constexpr int kTogether = 8;
#pragma unroll
            for (int first = 0; first < kLaneColumns; first += kTogether) {
                float4 residuals[kTogether] = {};
                visit(first, kTogether, [&](int i, int owner) {
                    residuals[i - first] = *reinterpret_cast<const float4 *>(at(merge.residual, owner));
                });
                visit(first, kTogether, [&](int i, int owner) {
                    *reinterpret_cast<float4 *>(at(merge.out, owner)) =
                        apply(affine, finished(i)) + residuals[i - first];
                });
            }
        } else if (product_.activation.kind) {
            visit(0, kLaneColumns, [&](int i, int owner) {
                const float4 x = finished(i), hidden{activate(x.x), activate(x.y), activate(x.z), activate(x.w)};
                stage(owner, 0, {hidden.x, hidden.z});
                stage(owner, 1, {hidden.y, hidden.w});
                if (merge.out) {
                    *reinterpret_cast<float4 *>(at(merge.out, owner)) = hidden;
                }
            });
        } else {
            visit(0, kLaneColumns,
                  [&](int i, int owner) { *reinterpret_cast<float4 *>(at(merge.out, owner)) = finished(i); });
        }
    }

private:
    // Calls `use(i, owner)` for those of `count` of the lane's columns that the tile has.
    template <typename Use>
    __device__ __forceinline__ void visit(int first, int count, Use use) const {
#pragma unroll
        for (int i = first; i < first + count; ++i) {
            const int2 owners = reinterpret_cast<const int2 *>(table_)[i / 2 * 4 + threadIdx.x % 4];
            if (i / 2 * 8 + i % 2 < columns_) {
                use(i, i % 2 ? owners.y : owners.x);
            }
        }
    }

    const Product & product_;
    int * table_;
    int columns_; // from the lane's first on
    int row_;
    int owners_[kWideGroup / 32];
    float scales_[2], biases_[4];
};

} // namespace flashrt::sm90
