// What the patched host calls. This is the overlay's only public header.
#pragma once

#define FLASHRT_API __attribute__((visibility("default")))

struct CUgraph_st;
struct CUstream_st;
struct ggml_backend_buffer;
struct ggml_cgraph;
struct ggml_tensor;
struct flashrt_context;

// What the overlay may ask of the host while a graph runs. Each function gets `backend` back.
struct flashrt_host {
    void * backend;
    CUstream_st * (*stream)(void * backend);
    bool (*forks)(void * backend, const ggml_tensor * node); // other streams start after this node
    // Runs a FLASH_ATTN_EXT node on stock's own choice of kernel, or on its F32 vector kernel (F16 heads of 64 or 128).
    void (*attend)(void * backend, ggml_tensor * node, bool vector);
    // Stock's launches for a FLASH_ATTN_EXT node, none of which has run. The caller destroys the graph.
    CUgraph_st * (*record_attention)(void * backend, ggml_tensor * node);
    // Frees device memory. That waits for the device, which must not happen while another thread captures a graph.
    void (*release)(void * data);
    // Runs a MUL_MAT node on cuBLAS.
    void (*multiply)(void * backend, ggml_tensor * node);
};

// One for each CUDA backend context. Null if the overlay is switched off or the GPU is too old for it.
FLASHRT_API flashrt_context * flashrt_create(int cuda_device, flashrt_host host);
FLASHRT_API void flashrt_destroy(flashrt_context * context);

// Drops what was derived from the weights in a buffer.
FLASHRT_API void flashrt_buffer_freed(const ggml_backend_buffer * buffer);

// Launches the window that starts at node `first`, and returns how many nodes it covers, or 0.
FLASHRT_API int flashrt_run(flashrt_context * context, const ggml_cgraph * graph, int first);

// The name of a row of the window table, and how often this process has launched or captured it. Null past the last.
extern "C" FLASHRT_API const char * flashrt_fired(int row, long long * count);
