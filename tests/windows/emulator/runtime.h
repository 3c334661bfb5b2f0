// cuda_runtime.h and cuda.h, as far as the overlay uses them. Each call is done when it returns.
//
// The GPU is a slice of an H100, too small for clusters, and its memory is this process's.
#pragma once

#include <cstdlib>
#include <cstring>
#include <typeinfo>

#include "emulator/threads.h"

struct CUstream_st;

namespace emulator {

// Prints a line that names the launch's type of arguments.
void log_launch(const std::type_info & arguments);

} // namespace emulator

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum { cudaEnableDefault, cudaSharedmemCarveoutMaxShared };
enum { cudaFuncAttributePreferredSharedMemoryCarveout, cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaLaunchAttributeProgrammaticStreamSerialization, cudaLaunchAttributeClusterDimension };

// Each is its own value.
enum cudaDeviceAttr {
    cudaDevAttrComputeCapabilityMajor = 9,
    cudaDevAttrComputeCapabilityMinor = 0,
    cudaDevAttrMultiProcessorCount = 14,
    cudaDevAttrMaxSharedMemoryPerBlockOptin = emulator::kSharedBytes,
    cudaDevAttrIntegrated = 0,
};

struct cudaFuncAttributes {
    size_t sharedSizeBytes = 0;
};

struct cudaLaunchAttribute {
    int id;
    struct {
        int programmaticStreamSerializationAllowed;
        dim3 clusterDim;
    } val;
};

struct cudaLaunchConfig_t {
    dim3 blocks, threads;
    size_t shared_bytes;
    CUstream_st * stream;
    cudaLaunchAttribute * attrs;
    unsigned numAttrs;
};

#define cudaGetErrorString(status) "refused by the emulator"
#define cudaGetLastError() cudaSuccess
#define cudaStreamSynchronize(stream) cudaSuccess
#define cudaFuncGetAttributes(...) cudaSuccess
#define cudaFuncSetAttribute(...) cudaSuccess
#define cudaGetDevice(device) (*(device) = 0, cudaSuccess)
#define cudaDeviceGetAttribute(value, attribute, device) (*(value) = (attribute), cudaSuccess)
#define cudaStreamIsCapturing(stream, status) (*(status) = cudaStreamCaptureStatusNone, cudaSuccess)
#define cudaMemGetInfo(free, total) (*(free) = *(total) = size_t(8) << 30, cudaSuccess)
#define cudaMemcpy(to, from, bytes, kind) (std::memcpy(to, from, bytes), cudaSuccess)
#define cudaMemcpyAsync(to, from, bytes, kind, stream) cudaMemcpy(to, from, bytes, kind)
#define cudaMemsetAsync(data, value, bytes, stream) (std::memset(data, value, bytes), cudaSuccess)
#define cudaFree std::free

// The memory starts as NaNs.
template <typename T>
cudaError_t cudaMalloc(T ** data, size_t bytes) {
    if (posix_memalign(reinterpret_cast<void **>(data), 256, bytes)) {
        return cudaErrorMemoryAllocation;
    }
    return cudaMemsetAsync(*data, -1, bytes, nullptr);
}

template <typename Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t * config, void (*kernel)(Args), const Args & args) {
    emulator::log_launch(typeid(Args));
    emulator::run_grid(config->blocks, config->threads, config->shared_bytes, [&] { kernel(args); });
    return cudaSuccess;
}

using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
enum { CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_128B };
enum {
    CU_TENSOR_MAP_DATA_TYPE_UINT32,
    CU_TENSOR_MAP_INTERLEAVE_NONE,
    CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
};

// Of 32-bit words, in two dimensions.
struct CUtensorMap {
    const uint32_t * data;
    uint64_t sizes[2], row_bytes;
    uint32_t box[2];
    bool swizzled;
};

// It refuses what the driver does.
inline CUresult cuTensorMapEncodeTiled(CUtensorMap * map, int, int, void * data, const uint64_t * sizes,
                                       const uint64_t * strides, const uint32_t * box, const uint32_t *, int,
                                       int swizzle, int, int) {
    *map = {static_cast<const uint32_t *>(data), {sizes[0], sizes[1]}, strides[0], {box[0], box[1]}, swizzle != 0};
    const bool aligned = (reinterpret_cast<uintptr_t>(data) | strides[0] | 4 * box[0]) % 16 == 0;
    const bool fits = sizes[0] && sizes[1] && box[0] - 1 < (swizzle ? 32 : 256) && box[1] - 1 < 256;
    return aligned && fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

#define cudaGetDriverEntryPointByVersion(name, function, ...)                                                          \
    (*(function) = reinterpret_cast<void *>(cuTensorMapEncodeTiled), cudaSuccess)
