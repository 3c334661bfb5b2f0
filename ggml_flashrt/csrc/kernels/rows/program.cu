// A thread takes a quad through all steps, or two quads of a long row, as in stock's norm.
#include "kernels/matmul/staged.cuh"

namespace flashrt {
namespace {

constexpr int kMostThreads = ProgramArgs::kMostThreads;

template <typename Map>
__device__ __forceinline__ float4 each(float4 v, Map map) {
    return {map(v.x), map(v.y), map(v.z), map(v.w)};
}

__device__ __forceinline__ const float * place_of(const RowOperand & operand, uint32_t index) {
    const uint32_t run = index / operand.run;
    return operand.data + size_t(operand.picks ? operand.picks[run] : run) * operand.stride +
           (operand.spread ? 0 : index - run * operand.run);
}

__device__ __forceinline__ float4 read(const RowOperand & operand, uint32_t index, float4 held) {
    if (!operand.data) {
        return held;
    }
    const float * from = place_of(operand, index);
    return operand.spread ? float4{*from, *from, *from, *from} : *reinterpret_cast<const float4 *>(from);
}

__device__ __forceinline__ float4 rotated(float4 v, int size) {
    v = {v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w};
    v = {v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w};
#pragma unroll 1
    for (int apart = 1; apart < size / 4; apart *= 2) {
        v = each(v, [&](float x) { return rotate_lanes(x, apart); });
    }
    return v;
}

template <int kQuads, typename Args>
__global__ void __launch_bounds__(kMostThreads) run_program(const __grid_constant__ Args args) {
    __shared__ float warp_squares[2][32];
    const bool by_warps = args.piece_threads == 32;
    const int lane = threadIdx.x % 32, thread = by_warps ? lane : threadIdx.x;
    const uint32_t start =
        (by_warps ? blockIdx.x * ProgramArgs::kShortPieces + threadIdx.x / 32 : blockIdx.x) * args.piece;
    uint32_t indices[kQuads];
    bool present[kQuads];
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
        const int place = 4 * (thread + i * kMostThreads);
        present[i] = place < args.piece && start + place < args.values;
        indices[i] = present[i] ? start + place : 0;
    }
#pragma unroll 1
    for (int s = 1; s < args.count && gridDim.x <= 16; ++s) {
        if (const RowOperand & operand = args.steps[s].operand; operand.data && !operand.picks) {
            for (uint32_t index : indices) {
                prefetch(place_of(operand, index));
            }
        }
    }
    if constexpr (batched::kStages<Args>) {
        begin_staging(args.staging);
    }
    pdl_wait();

    float4 values[kQuads] = {}, held[kQuads] = {};
#pragma unroll 1
    for (int s = 0, norms = 0; s < args.count; ++s) {
        const RowStep & step = args.steps[s];
        float4 operands[kQuads];
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
            operands[i] = read(step.operand, indices[i], held[i]);
        }
        const auto update = [&](auto map) {
#pragma unroll
            for (int i = 0; i < kQuads; ++i) {
                values[i] = map(values[i], i);
            }
        };
        if (step.op == RowStep::load) {
            update([&](float4 x, int i) { return held[i] = x, operands[i]; });
        } else if (step.op == RowStep::add) {
            update([&](float4 x, int i) { return x + operands[i]; });
        } else if (step.op == RowStep::mul) {
            update([&](float4 x, int i) { return x * operands[i]; });
        } else if (step.op == RowStep::mul_add) {
            const RowOperand & addend = args.steps[++s].operand;
            update([&](float4 x, int i) {
                const float4 w = operands[i], a = read(addend, indices[i], held[i]);
                return float4{fmaf(x.x, w.x, a.x), fmaf(x.y, w.y, a.y), fmaf(x.z, w.z, a.z), fmaf(x.w, w.w, a.w)};
            });
        } else if (step.op == RowStep::norm) {
            float squares = 0.0f;
            update([&](float4 x, int i) { return squares += present[i] ? sum_of_squares(x) : 0.0f, x; });
            squares = lane_sum(squares);
            if (!by_warps) {
                float * const sums = warp_squares[norms++ % 2];
                if (lane == 0) {
                    sums[threadIdx.x / 32] = squares;
                }
                __syncthreads();
                squares = lane_sum(lane < blockDim.x / 32 ? sums[lane] : 0.0f);
            }
            const float factor = norm_factor<1>(&squares, args.width, step.affine.offset);
            update([&](float4 x, int) { return x * factor; });
        } else if (step.op == RowStep::scale) {
            update([&](float4 x, int) { return apply(step.affine, x); });
        } else if (step.op == RowStep::rotate) {
            update([&](float4 x, int) { return rotated(x * step.affine.factor, step.size); });
        } else if (step.op == RowStep::tanh) {
            update([&](float4 x, int) { return each(x, [](float v) { return tanhf(v); }); });
        } else {
            update([&](float4 x, int) { return step.op == RowStep::silu ? x * each(x, sigmoid) : each(x, sigmoid); });
        }
    }
    if (args.overwrites_operand) {
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
        if (present[i] && (!batched::kStages<Args> || args.out)) {
            *reinterpret_cast<float4 *>(args.out + indices[i]) = values[i];
        }
    }
    if constexpr (batched::kStages<Args>) {
        stage_held(args.staging, values, indices, present);
    }
}

template <typename Args>
void launch_program(const Queue & queue, const Grid & grid, const Args & args) {
    launch_kernel(queue, grid, args.piece > 4 * kMostThreads ? run_program<2, Args> : run_program<1, Args>, args);
}

} // namespace

void launch(const Queue & queue, const Grid & grid, const ProgramArgs & args) {
    launch_program(queue, grid, args);
}

void batched::launch(const Queue & queue, const Grid & grid, const Staged<ProgramArgs> & args) {
    launch_program(queue, grid, args);
}

void launch(const Queue & queue, const Grid &, const ZeroArgs & args) {
    check(cudaMemsetAsync(args.data, 0, args.bytes, queue.stream), "clearing memory");
}

} // namespace flashrt
