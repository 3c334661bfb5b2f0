// Device memory for what windows pass between their kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "core/device.h"

namespace flashrt {

// One for each backend context. It only grows, and keeps outgrown blocks, since captured graphs still use them.
class Scratch {
public:
    Scratch() = default;
    Scratch(const Scratch &) = delete;
    Scratch & operator=(const Scratch &) = delete;
    ~Scratch();

    // Null if the GPU is full, or if growing would allocate while `stream` is being captured.
    char * reserve(size_t bytes, CUstream_st * stream);

    size_t held_bytes() const { return held_; }

private:
    std::vector<char *> blocks_;
    size_t capacity_ = 0;
    size_t held_ = 0;
};

// Cuts scratch into arrays. With a null base it only measures.
class Carver {
public:
    explicit Carver(char * base) : base_(reinterpret_cast<uintptr_t>(base)) {}

    template <typename T>
    T * take(size_t count) {
        T * array = reinterpret_cast<T *>(base_ + used_);
        used_ += round_up(count * sizeof(T), 256);
        return array;
    }

    size_t used() const { return used_; }

private:
    uintptr_t base_;
    size_t used_ = 0;
};

} // namespace flashrt
