// W8A8 matmul on Hopper. One thread keeps the copy engine busy, and the MMAs read both operands from shared memory.
#include "core/launch.cuh"
#include "kernels/matmul/fp8_rounding.cuh"
#include "kernels/matmul/wide_tiles.cuh"
#include "kernels/ptx/boxes.cuh"

namespace flashrt::fp8 {
namespace {

using namespace sm90;

static_assert(kPanelSide == kRowBytes && 2 * kPanelSide == kTileRows, "a tile's step is two panels of weights");

// A slot holds two panels of weights, then the tile's columns.
constexpr int kPanelBytes = kPanelSide * kPanelSide;
using Slots = Ring<4, 2 * kPanelBytes + kWideGroup * kRowBytes>;

struct Shared {
    char slots[Slots::kBytes];
    Slots::Barriers barriers;
    TileTables tables;
};

struct Fp8Launch {
    Boxes weights[3][2], inputs[3];
    float2 alphas[3];
    Tiling tiling;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ void produce(const Fp8Launch & args, const Tile & tile, Slots & ring) {
    const Product & product = args.tiling.products[tile.product];
    const bool glu = product.up.data;
    const int steps = ceil_div(product.matrix.width, kPanelSide);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
        ring.await_empty();
        ring.full().arrive_expecting(2 * kPanelBytes + args.tiling.dense_columns * kRowBytes);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const int panel = (glu ? tile.row_tile : 2 * tile.row_tile + side) * steps + step;
            args.weights[tile.product][glu && side].copy(ring.slot() + side * kPanelBytes, panel * kPanelSide, 0,
                                                         ring.full());
        }
        args.inputs[tile.product].copy(ring.slot() + 2 * kPanelBytes, tile.first_column, step * kRowBytes, ring.full());
    }
}

// An MMA takes every other group of eight rows of a panel.
template <int kColumns>
__device__ __forceinline__ void multiply(Sums<kColumns> & sums, bool glu, int steps, Slots & ring) {
    const int consumer = warp_index() / 4 - 1;
    pin(sums.pairs[0]);
    pin(sums.pairs[1]);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        ring.await_full();
        fence_registers();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int m = i % 2, start = (glu ? m : consumer) * kPanelBytes + (glu ? consumer : m) * 8 * kRowBytes;
            mma_e4m3(sums.pairs[m], describe(ring.slot() + start, 2) + i / 2 * 2,
                     describe(ring.slot() + 2 * kPanelBytes) + i / 2 * 2);
        }
        commit_mmas();
        await_mmas<1>();
        if (step > 0) {
            ring.release_previous();
        }
        ring.advance();
    }
    await_mmas<0>();
    pin(sums.pairs[0]);
    pin(sums.pairs[1]);
    ring.release_previous();
}

__device__ __forceinline__ void consume(const Fp8Launch & args, const Tile & tile, Slots & ring, TileTables & tables) {
    const Product & product = args.tiling.products[tile.product];
    const TileEpilogue epilogue(args.tiling, tile, args.alphas[tile.product], tables);
    with_sums(args.tiling.dense_columns, [&](auto sums) {
        multiply(sums, uniform(product.up.data != nullptr), uniform(ceil_div(product.matrix.width, kPanelSide)), ring);
        uint8_t * const staged = reinterpret_cast<uint8_t *>(product.staged) + position(epilogue.row());
        const uint32_t width = product.matrix.rows;
        Rounder round(product.staged_fp8);
        epilogue.store(sums, [&](uint32_t owner, int odd_row, float2 values) {
            *reinterpret_cast<uint16_t *>(staged + size_t(owner) * width + position(odd_row)) =
                round(values.x, values.y);
        });
    });
}

#endif

__global__ void __launch_bounds__(kTileThreads, 1) fp8_tiles([[maybe_unused]] const __grid_constant__ Fp8Launch args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char tile_memory[];
    Shared & shared = *reinterpret_cast<Shared *>(tile_memory);
    shared.barriers.init(1);
    const int tiles = args.tiling.list(shared.tables);
    pdl_wait();
    Slots ring{shared.slots, shared.barriers};
    if (warp_index() >= 4) {
        claim_registers<kConsumerRegisters>();
        for (int i = 0; i < tiles; ++i) {
            consume(args, shared.tables.tiles[i], ring, shared.tables);
        }
    } else {
        give_up_registers<kProducerRegisters>();
        for (int i = 0; threadIdx.x == 0 && i < tiles; ++i) {
            produce(args, shared.tables.tiles[i], ring);
        }
    }
#endif
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const MatmulArgs & args) {
    static_assert(sizeof(Shared) <= Tiling::kSharedBytes, "configure counts on this");
    Fp8Launch plan{{}, {}, {}, {args}};
    for (int i = 0; i < 3 && args.products[i].matrix.data; ++i) {
        const Product & product = args.products[i];
        const Weights & second = product.up.data ? product.up : product.matrix;
        for (int side = 0; side <= bool(product.up.data); ++side) {
            plan.weights[i][side] = Boxes(product.fp8_copies[side], copy_bytes(product.matrix) / kRowBytes, kRowBytes,
                                          kPanelSide, kRowBytes, true);
        }
        plan.inputs[i] =
            Boxes(product.in, args.tokens, product.matrix.width, plan.tiling.dense_columns, kRowBytes, true);
        plan.alphas[i] = {product.matrix.fp8->alpha, second.fp8->alpha};
    }
    launch_kernel(queue, grid, fp8_tiles, plan);
}

} // namespace flashrt::fp8
