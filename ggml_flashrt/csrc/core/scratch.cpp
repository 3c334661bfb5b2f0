#include "core/scratch.h"

#include "core/check.h"

namespace flashrt {

Scratch::~Scratch() {
    for (char * block : blocks_) {
        cudaFree(block);
    }
}

char * Scratch::reserve(size_t bytes, CUstream_st * stream) {
    if (!blocks_.empty() && bytes <= capacity_) {
        return blocks_.back();
    }
    cudaStreamCaptureStatus capture;
    check(cudaStreamIsCapturing(stream, &capture), "asking about graph capture");
    if (capture != cudaStreamCaptureStatusNone) {
        return nullptr;
    }
    // Powers of two keep all outgrown blocks together smaller than the newest.
    size_t capacity = size_t(2) << 20;
    while (capacity < bytes) {
        capacity *= 2;
    }
    char * block = nullptr;
    if (cudaMalloc(&block, capacity) != cudaSuccess) {
        cudaGetLastError(); // or the host's next check would report it
        return nullptr;
    }
    blocks_.push_back(block);
    capacity_ = capacity;
    held_ += capacity;
    return block;
}

} // namespace flashrt
