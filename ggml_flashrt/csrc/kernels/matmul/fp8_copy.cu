// Makes the FP8 copy of a matrix. A warp takes one row of a panel.
#include "core/launch.cuh"
#include "kernels/formats/nvfp4.h"
#include "kernels/matmul/fp8_rounding.cuh"

namespace flashrt::fp8 {

constexpr int kRowWarps = CopyArgs::kWarps;

static __device__ __forceinline__ float weight_at(const Weights & matrix, int row, int k) {
    const char * bytes = reinterpret_cast<const char *>(matrix.row(0, row));
    if (matrix.format != GGML_TYPE_NVFP4) {
        const uint16_t bits = formats::read<uint16_t>(bytes + 2 * k);
        return matrix.format == GGML_TYPE_F16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
    }
    const uint4 word = formats::nvfp4::load(bytes, k / kBlockValues, k / 16 % 2 * 2 + k / 4 % 2).decode(k / 32 % 2);
    const uint32_t pair = formats::word_of(word, k % 2 * 2 + k / 8 % 2);
    return __uint_as_float(k & 2 ? pair & 0xffff0000 : pair << 16) * formats::nvfp4::kGain;
}

static __global__ void __launch_bounds__(32 * kRowWarps) copy_rows(const __grid_constant__ CopyArgs args) {
    const int row = blockIdx.x * kRowWarps + threadIdx.x / 32, column = threadIdx.x % 32 * 4;
    const int k = blockIdx.y * kPanelSide + column;
    pdl_wait();
    float4 values{};
    if (row < args.matrix.rows && k < args.matrix.width) {
        values = {weight_at(args.matrix, row, k), weight_at(args.matrix, row, k + 1),
                  weight_at(args.matrix, row, k + 2), weight_at(args.matrix, row, k + 3)};
    }
    // In each 32 rows, those of the same place among four neighbours lie together, as the matmul's lanes hold them.
    const int place = row % kPanelSide / 32 * 32 + row % 4 * 8 + row / 4 % 8;
    const size_t panel = size_t(row / kPanelSide) * gridDim.y + blockIdx.y;
    Rounder round({args.inverse});
    store_quad(args.copy + (panel * kPanelSide + place) * kPanelSide, column, values, round);
}

void launch(const Queue & queue, const Grid & grid, const CopyArgs & args) {
    launch_kernel(queue, grid, copy_rows, args);
}

} // namespace flashrt::fp8
