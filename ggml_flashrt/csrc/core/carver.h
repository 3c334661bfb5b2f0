// Cuts scratch into arrays.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/device.h"

namespace flashrt {

class Carver {
public:
    // For measuring. No array is null, as null means that there is none.
    static constexpr uintptr_t kNowhere = 4096;
    static constexpr int kCounters = 256;

    explicit Carver(uintptr_t base = kNowhere) : base_(base) {}

    template <typename T>
    T * take(size_t count) {
        T * array = reinterpret_cast<T *>(base_ + used_);
        used_ += round_up(count * sizeof(T), 256);
        return array;
    }

    // These lie before the arrays. They are zero between launches.
    unsigned * counters() {
        used_ = std::max<size_t>(used_, 256);
        return reinterpret_cast<unsigned *>(base_) - kCounters;
    }

    size_t used() const { return used_; }

private:
    uintptr_t base_;
    size_t used_ = 0;
};

} // namespace flashrt
