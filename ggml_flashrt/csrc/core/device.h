// What matchers and launchers know about a GPU. Tests make these up.
#pragma once

#include <cstddef>

struct CUstream_st;

namespace flashrt {

struct Device {
    int compute_capability; // 90 for Hopper
    int sm_count;
    size_t shared_bytes; // most shared memory that one block may ask for
    bool wgmma = false;  // it is a Hopper, and the overlay was compiled for sm_90a
    int ordinal = 0;     // CUDA's number for it

    // The most blocks in a cluster; larger ones were slower than one more kernel. A slice of a GPU may have no room.
    constexpr int cluster_blocks() const { return compute_capability == 90 && sm_count >= 100 ? 8 : 0; }
};

// Where kernels go.
struct Queue {
    Device device;
    CUstream_st * stream;
    bool pdl; // launch with programmatic dependent launch
};

constexpr int ceil_div(int a, int b) {
    return (a + b - 1) / b;
}

constexpr size_t round_up(size_t n, size_t step) {
    return (n + step - 1) / step * step;
}

} // namespace flashrt
