// One lane keeps the copy engine busy, and one warpgroup multiplies. Each group of eight tokens is finished by one
// block of the cluster, to which all send their sums.
//
//   shared memory:  stages, each of weights and then tokens | barriers | in a cluster, what the others send
//
// The totals then take the first stages' place, with a row for each token.
#include "core/launch.cuh"
#include "kernels/matmul/finish.cuh"
#include "kernels/matmul/fp8_rounding.cuh"
#include "kernels/matmul/slim.h"
#include "kernels/matmul/staging.cuh"
#include "kernels/ptx/boxes.cuh"
#include "kernels/ptx/cluster.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace flashrt::batched {

using namespace sm90;

struct SlimLaunch {
    Boxes weights[3][2], input;
    SlimArgs args;
    float2 gains[3];
};

namespace {

constexpr int kTileRows = SlimArgs::kTileRows, kBoxRows = kTileRows / 2;
static_assert(SlimArgs::kStepBytes == kRowBytes && SlimArgs::kThreads == kGroupThreads + 32, "as the MMAs need");

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kGroupColumns = SlimArgs::kGroupColumns, kTotalStride = SlimArgs::kTotalStride;
constexpr int kWeightBytes = kTileRows * kRowBytes;

struct Barriers {
    Barrier full[SlimArgs::kMostStages], empty[SlimArgs::kMostStages], landed;
};

static_assert(sizeof(Barriers) <= SlimArgs::kBarrierBytes, "configure counts on this");

template <bool kFp8, int kColumns>
class Block {
public:
    __device__ __forceinline__ Block(const SlimLaunch & launch, char * shared) : launch_(launch), shared_(shared) {
        if (threadIdx.x < args_.stages) {
            barriers().full[threadIdx.x].init(1);
            barriers().empty[threadIdx.x].init(kGroupThreads / 32);
            fence_shared();
        } else if (threadIdx.x == kGroupThreads && gridDim.x > 1) {
            barriers().landed.init(1);
            barriers().landed.arrive_expecting(own_groups() * gridDim.x * kGroupColumns * kTileRows * sizeof(float));
        }
        __syncthreads();
    }

    // The first stages' weights are on their way before the wait.
    __device__ __forceinline__ void produce() const {
        const int early = min(args_.stages, steps_);
        launch_.input.prefetch_map();
#pragma unroll 1
        for (int step = 0; step < early; ++step) {
            request_weights(step, step);
        }
        pdl_wait();
#pragma unroll 1
        for (int step = 0, stage = 0, parity = 1; step < steps_; ++step, advance(stage, parity)) {
            if (step >= early) {
                barriers().empty[stage].wait(parity);
                request_weights(step, stage);
            }
            launch_.input.copy(stage_at(stage) + kWeightBytes, first_column_, (first_step_ + step) * kRowBytes,
                               barriers().full[stage]);
        }
    }

    __device__ __forceinline__ void consume() const {
        const bool glu = product_.up.data;
        const int quad = threadIdx.x % (glu ? kBoxRows / 4 : kTileRows / 4), row = first_row_ + 4 * quad;
        const bool present = row < product_.matrix.rows;
        const QuadEpilogue epilogue(product_, present ? row : 0, launch_.gains[which_]);
        float sums[kColumns / 2] = {};
        pdl_wait();
        multiply(sums);
        gridDim.x > 1 ? add_up(sums) : keep(sums);
        barrier_of<kGroupThreads>();

        fp8::Rounder round(product_.staged_fp8);
        const int step = glu ? 2 * kGroupColumns : kGroupColumns;
#pragma unroll 1
        for (int own = threadIdx.x * step / kGroupThreads; own < own_groups() * kGroupColumns; own += step) {
            const int group = own / kGroupColumns, column = own % kGroupColumns;
            const size_t token = first_column_ + (group * gridDim.x + blockIdx.x) * kGroupColumns + column;
            if (present && token < args_.tokens) {
                const float4 x =
                    epilogue.store(token, totals(own)[quad], glu ? totals(own)[quad + kBoxRows / 4] : float4{});
                if (product_.staged && product_.staged_fp8.inverse) {
                    fp8::store_quad(reinterpret_cast<uint8_t *>(product_.staged) + token * product_.matrix.rows, row, x,
                                    round);
                } else if (product_.staged) {
                    store_in_order(product_.staged + token * staged_width(product_.matrix.rows), row, x);
                }
            }
        }
    }

private:
    __device__ char * stage_at(int stage) const { return shared_ + stage * SlimArgs::stage_bytes(kColumns); }
    __device__ Barriers & barriers() const { return *reinterpret_cast<Barriers *>(stage_at(args_.stages)); }

    // This thread's sums of one of the block's own groups, from one block of the cluster.
    __device__ float4 * inbox(int group, int from) const {
        return reinterpret_cast<float4 *>(stage_at(args_.stages) + SlimArgs::kBarrierBytes) +
               (group * gridDim.x + from) * kGroupThreads + threadIdx.x;
    }

    __device__ float4 * totals(int own_column) const {
        return reinterpret_cast<float4 *>(shared_) + own_column * (kTotalStride / 4);
    }

    __device__ int own_groups() const { return (groups_ + gridDim.x - 1 - blockIdx.x) / gridDim.x; }

    __device__ void advance(int & stage, int & parity) const {
        stage = stage + 1 == args_.stages ? 0 : stage + 1;
        parity ^= stage == 0;
    }

    // For a GLU, the second box is up's.
    __device__ __forceinline__ void request_weights(int step, int stage) const {
        const bool glu = product_.up.data;
        barriers().full[stage].arrive_expecting(SlimArgs::stage_bytes(kColumns));
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const Boxes & boxes = launch_.weights[which_][glu && side];
            int row = first_row_ + (glu ? 0 : side * kBoxRows), byte = (first_step_ + step) * kRowBytes;
            if constexpr (kFp8) {
                row = (row / fp8::kPanelSide * args_.steps() + first_step_ + step) * fp8::kPanelSide +
                      row % fp8::kPanelSide;
                byte = 0;
            }
            boxes.copy(stage_at(stage) + side * kBoxRows * kRowBytes, row, byte, barriers().full[stage]);
        }
    }

    __device__ __forceinline__ void multiply(float (&sums)[kColumns / 2]) const {
        pin(sums);
#pragma unroll 1
        for (int step = 0, stage = 0, parity = 0, previous = 0; step < steps_; ++step) {
            barriers().full[stage].wait(parity);
            const uint64_t weights = describe(stage_at(stage)), tokens = describe(stage_at(stage) + kWeightBytes);
            fence_registers();
#pragma unroll
            for (int piece = 0; piece < kRowBytes / 16; piece += 2) {
                kFp8 ? mma_e4m3(sums, weights + piece, tokens + piece)
                     : mma_bf16(sums, weights + piece, tokens + piece);
            }
            commit_mmas();
            await_mmas<1>();
            if (step > 0 && elected()) {
                barriers().empty[previous].arrive();
            }
            previous = stage;
            advance(stage, parity);
        }
        await_mmas<0>();
        pin(sums);
        barrier_of<kGroupThreads>(); // no warp reads a stage any more
    }

    // A lane has two rows of two columns. An FP8 copy has neighbouring rows eight places apart.
    __device__ __forceinline__ void keep(int group, float4 sums) const {
        const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4;
        const int row = kFp8 ? warp / 2 * kBoxRows + 4 * g + warp % 2 * 2 : 16 * warp + g, apart = kFp8 ? 1 : 8;
        float * const to = reinterpret_cast<float *>(totals(group * kGroupColumns + threadIdx.x % 4 * 2)) + row;
        to[0] = sums.x;
        to[kTotalStride] = sums.y;
        to[apart] = sums.z;
        to[apart + kTotalStride] = sums.w;
    }

    static __device__ __forceinline__ float4 of_group(const float (&sums)[kColumns / 2], int group) {
        return {sums[4 * group], sums[4 * group + 1], sums[4 * group + 2], sums[4 * group + 3]};
    }

    __device__ __forceinline__ void keep(const float (&sums)[kColumns / 2]) const {
#pragma unroll
        for (int group = 0; group < kColumns / kGroupColumns; ++group) {
            keep(group, of_group(sums, group));
        }
    }

    __device__ __forceinline__ void add_up(const float (&sums)[kColumns / 2]) const {
        const int shift = __ffs(gridDim.x) - 1;
        cluster::await_others();
#pragma unroll
        for (int group = 0; group < kColumns / kGroupColumns; ++group) {
            if (const int owner = group & (gridDim.x - 1); group < groups_) {
                cluster::send(cluster::in_block(inbox(group >> shift, blockIdx.x), owner), of_group(sums, group),
                              cluster::in_block(&barriers().landed, owner));
            }
        }
        barriers().landed.wait();
#pragma unroll 1
        for (int group = 0; group < own_groups(); ++group) {
            float4 total{};
#pragma unroll 2
            for (int from = 0; from < gridDim.x; from += 2) {
                total = total + (*inbox(group, from) + *inbox(group, from + 1));
            }
            keep(group, total);
        }
    }

    const SlimLaunch & launch_;
    char * shared_;
    const SlimArgs & args_ = launch_.args;
    int tile_ = args_.column_tiles > 1 ? blockIdx.y / 2 : blockIdx.y;
    int which_ = (tile_ >= args_.first_tiles[1]) + (tile_ >= args_.first_tiles[2]);
    const Product & product_ = args_.products[which_];
    int first_row_ = (tile_ - args_.first_tiles[which_]) * SlimArgs::output_rows(product_);
    int first_column_ = (blockIdx.y - tile_ * args_.column_tiles) * kColumns;
    int groups_ = ceil_div(min(args_.tokens - first_column_, kColumns), kGroupColumns);
    int first_step_ = blockIdx.x * args_.split_steps, steps_ = min(args_.split_steps, args_.steps() - first_step_);
};

#endif

template <bool kFp8, int kColumns>
__global__ void __launch_bounds__(SlimArgs::kThreads, 2)
    slim_tile([[maybe_unused]] const __grid_constant__ SlimLaunch launch) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char slim_memory[];
    const Block<kFp8, kColumns> block(launch, slim_memory);
    if (gridDim.x > 1) {
        cluster::announce();
    }
    pdl_begin(launch.args.constant);
    if (warp_index() < kGroupThreads / 32) {
        block.consume();
        return;
    }
    if (threadIdx.x == kGroupThreads) {
        block.produce();
    }
    if (__syncwarp(); gridDim.x > 1) {
        cluster::await_others();
    }
#endif
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const SlimArgs & args) {
    const Weights & first = args.products[0].matrix;
    SlimLaunch plan{};
    plan.args = args;
    plan.input = Boxes(args.products[0].in, args.tokens, args.row_bytes(), args.columns, kRowBytes, true,
                       first.fp8 ? first.width : staged_width(first.width) * sizeof(Bf16));
    for (int i = 0; i < 3 && args.products[i].matrix.data; ++i) {
        const Product & product = args.products[i];
        const Weights & second = product.up.data ? product.up : product.matrix;
        for (int side = 0; side <= bool(product.up.data); ++side) {
            const Weights & matrix = side ? second : product.matrix;
            plan.weights[i][side] = first.fp8
                                        ? Boxes(product.fp8_copies[side], fp8::copy_bytes(matrix) / kRowBytes,
                                                kRowBytes, kBoxRows, kRowBytes, true)
                                        : Boxes(matrix.data, matrix.rows, matrix.row_bytes, kBoxRows, kRowBytes, true);
        }
        plan.gains[i] = first.fp8 ? float2{product.matrix.fp8->alpha, second.fp8->alpha} : float2{1.0f, 1.0f};
    }
    const auto of_few = first.fp8 ? slim_tile<true, 32> : slim_tile<false, 32>;
    const auto of_many = first.fp8 ? slim_tile<true, 64> : slim_tile<false, 64>;
    launch_kernel(queue, grid, args.columns == 32 ? of_few : of_many, plan);
}

} // namespace flashrt::batched
