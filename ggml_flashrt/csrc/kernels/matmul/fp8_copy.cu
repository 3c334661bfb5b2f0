// Makes the FP8 copy of a matrix. A warp takes one row of a panel.
#include "core/launch.cuh"
#include "kernels/formats/nvfp4.h"
#include "kernels/matmul/fp8_rounding.cuh"

namespace flashrt::fp8 {

constexpr int kRowWarps = 8;

struct CopyLaunch {
    Matrix matrix;
    Fp8Product::Source source;
    float inverse;
    uint8_t * copy;
};

static __device__ __forceinline__ float weight_at(const CopyLaunch & args, int row, int k) {
    const Matrix & matrix = args.matrix;
    if (args.source != Fp8Product::nvfp4) {
        const uint16_t bits = reinterpret_cast<const uint16_t *>(matrix.data)[size_t(row) * matrix.width + k];
        return args.source == Fp8Product::f16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
    }
    const uint8_t * block = matrix.row(0, row) + k / kBlockValues * kBlockBytes;
    const int group = k / 16 % 4;
    const uint32_t code = block[4 + 8 * group + k % 8] >> (k & 8) / 2 & 15;
    return __uint_as_float(decode_word(code, Bf16Scales(block[group])[0]).x << 16) * kDecodedGain;
}

static __global__ void __launch_bounds__(32 * kRowWarps) copy_rows(const __grid_constant__ CopyLaunch args) {
    const int row = blockIdx.x * kRowWarps + threadIdx.x / 32, column = threadIdx.x % 32 * 4;
    const int k = blockIdx.y * kPanelSide + column;
    pdl_wait();
    float4 values{};
    if (row < args.matrix.rows && k < args.matrix.width) {
        values = {weight_at(args, row, k), weight_at(args, row, k + 1), weight_at(args, row, k + 2),
                  weight_at(args, row, k + 3)};
    }
    // In each 32 rows, those of the same place among four neighbours lie together, as the matmul's lanes hold them.
    const int place = row % kPanelSide / 32 * 32 + row % 4 * 8 + row / 4 % 8;
    const size_t panel = size_t(row / kPanelSide) * gridDim.y + blockIdx.y;
    Rounder round({args.inverse});
    store_quad(args.copy + (panel * kPanelSide + place) * kPanelSide, column, values, round);
}

void make_copy(const Queue & queue, const Matrix & matrix, uint8_t * copy) {
    const dim3 grid(round_up(matrix.rows, kPanelSide) / kRowWarps, ceil_div(matrix.width, kPanelSide));
    launch(queue, copy_rows, grid, 32 * kRowWarps, 0,
           CopyLaunch{matrix, matrix.fp8->source, matrix.fp8->weight_inverse, copy});
}

} // namespace flashrt::fp8
