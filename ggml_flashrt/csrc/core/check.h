// CUDA error checks.
#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

namespace flashrt {

// A failed launch leaves a graph half computed, so it ends the process, as it does in the host.
inline void check(cudaError_t status, const char * what) {
    if (status != cudaSuccess) {
        std::fprintf(stderr, "flashrt: %s: %s\n", what, cudaGetErrorString(status));
        std::abort();
    }
}

} // namespace flashrt
