// What matchers, lowering and kernels know about a GPU. Tests make these up.
#pragma once

#include <cstddef>

struct CUstream_st;

namespace flashrt {

// The choices that follow from measuring a GPU. lower/tuning.cpp has the values.
struct Tuning {
    // A block of a one-token product: its shared memory, and the weights that one of its warps asks for at once.
    struct Ring {
        int shared_bytes, job_bytes;
    };

    int cluster_blocks; // the most in a cluster; zero if launches form none
    int held_bytes;     // shared memory, up to which such a block holds all its weights at once
    int tile_bytes;     // the same for the kernels of small NVFP4 products
    Ring short_ring, long_ring;
    int long_block_bytes;         // of weights, from which a block takes the long ring
    int long_cells;               // from here on, a lone query's time goes to streaming the cache
    int most_runs, most_f16_runs; // of queries that each read the cache, and that each read a long F16 one
    int most_reread_values;       // of K, that more runs than those read of a short cache together
    int read_ahead_bytes;         // of K, and of V, that one short attention fetches for a long one
    int wide_tile_cost;           // of getting a wide tile's weights, in columns of its MMAs
    int mma_tile_cost;            // the same without wgmma
    int most_bf16_tokens;         // of a dense BF16 product in the narrow matmul
    int small_bf16_bytes;         // of a matrix that the slim matmul takes even with so few tokens
    int narrow_bytes, slim_bytes; // shared memory for a block of those two
};

struct Device {
    int compute_capability; // 90 for Hopper
    int sm_count;
    size_t shared_bytes; // most shared memory that one block may ask for
    bool wgmma;          // it is a Hopper, and the overlay was compiled for sm_90a
    Tuning tuning;
    int ordinal = 0;          // CUDA's number for it
    bool mma_prefill = false; // without wgmma, prefill products run on mma.sync
};

// Where kernels go.
struct Queue {
    Device device;
    CUstream_st * stream;
    bool pdl; // launch with programmatic dependent launch
};

// What a kernel's `configure` answers: how to launch it, or why it cannot run.
struct Grid {
    struct Blocks {
        int x = 1, y = 1, z = 1;
    };

    Blocks blocks;
    int threads = 0;
    size_t shared_bytes = 0;
    bool clustered = false; // each row of blocks runs together, and shares its memory
    const char * refusal = nullptr;
};

constexpr Grid refuse(const char * reason) {
    Grid grid;
    grid.refusal = reason;
    return grid;
}

constexpr int ceil_div(int a, int b) {
    return (a + b - 1) / b;
}

constexpr size_t round_up(size_t n, size_t step) {
    return (n + step - 1) / step * step;
}

} // namespace flashrt
