// Copies of two-dimensional boxes by Hopper's copy engine. What lies outside the tensor arrives as zeros.
#pragma once

#include <cuda.h>

#include "core/check.h"
#include "kernels/ptx/transfer.cuh"

namespace flashrt::sm90 {

// Rows of 32-bit words, cut into boxes. A kernel must take it as part of a __grid_constant__ parameter.
class Boxes {
public:
    Boxes() = default;

    // Rows are aligned to 16 bytes, and lie back to back unless they have a `stride`. With `swizzle`, a box is an MMA
    // operand, 128 bytes wide.
    Boxes(const void * data, size_t rows, size_t row_bytes, uint32_t box_rows, uint32_t box_bytes, bool swizzle,
          size_t stride = 0) {
        static const auto encode = [] {
            void * function;
            check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
                  "finding the driver's tensor maps");
            return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
        }();
        const cuuint64_t sizes[] = {row_bytes / 4, rows}, strides[] = {stride ? stride : row_bytes};
        const cuuint32_t box[] = {box_bytes / 4, box_rows}, steps[] = {1, 1};
        const CUresult status =
            encode(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, const_cast<void *>(data), sizes, strides, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
        check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describing a tensor's boxes");
    }

    // One thread copies the box that starts at `byte`, a multiple of 16, of `row`. `shared` is aligned to 128 bytes.
    __device__ void copy(void * shared, int row, int byte, Barrier & barrier) const {
        asm volatile("cp.async.bulk.tensor.2d." FRT_OWN_SHARED
                     ".global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
                     "[%4];" ::"r"(shared_address(shared)),
                     "l"(&map_), "r"(byte / 4), "r"(row), "r"(shared_address(&barrier))
                     : "memory");
    }

    // Saves the first copy a trip to memory.
    __device__ void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map_)); }

private:
    CUtensorMap map_;
};

} // namespace flashrt::sm90
