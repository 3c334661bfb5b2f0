// Device memory for what windows pass between their kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <vector>

#include "core/device.h"

namespace flashrt {

// Null unless the GPU has `room` bytes more than that. The host's pool ends the process when it cannot grow.
void * try_to_allocate(size_t bytes, size_t room);

bool is_capturing(CUstream_st * stream);

// One for each backend context. It holds at most 256 MiB or 5% of the weights, whichever is more.
class Scratch {
public:
    // `release` frees device memory at a moment when no thread captures a graph.
    explicit Scratch(std::function<void(void *)> release) : release_(std::move(release)) {}
    Scratch(const Scratch &) = delete;
    Scratch & operator=(const Scratch &) = delete;
    ~Scratch();

    // Counts a buffer of weights towards the limit, once.
    void note_weights(const void * buffer, size_t bytes);

    // Null past the limit, on a nearly full GPU, or if it would have to grow while `stream` is being captured.
    char * reserve(size_t bytes, CUstream_st * stream);

    size_t held_bytes() const;

private:
    struct Block {
        char * data;
        size_t bytes;
        bool captured; // a CUDA graph may replay it, so it outlives a larger block
    };

    bool grow(size_t bytes);

    std::function<void(void *)> release_;
    std::vector<Block> blocks_;
    std::set<const void *> weight_buffers_;
    size_t weight_bytes_ = 0;
};

} // namespace flashrt
