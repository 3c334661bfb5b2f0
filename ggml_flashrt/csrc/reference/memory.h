// The reference's only way to the device's memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <vector>

namespace flashrt::reference {

using Row = std::vector<double>;
using Indices = std::vector<int>;

class Memory {
public:
    using Read = std::function<void(void * to, const void * from, size_t bytes)>;

    explicit Memory(Read read) : read_(std::move(read)) {}

    // Empty if `from` is null.
    template <typename T>
    std::vector<T> read(const T * from, size_t count) const {
        std::vector<T> values(from ? count : 0);
        if (!values.empty()) {
            read_(values.data(), from, count * sizeof(T));
        }
        return values;
    }

    // One row of `rows`, or an empty one if they are null.
    Row row(const float * rows, size_t index, int width) const {
        const std::vector<float> values = read(rows ? rows + index * width : nullptr, width);
        return {values.begin(), values.end()};
    }

    // The chosen rows, back to back. Neighbours cost one read together.
    template <typename T>
    std::vector<T> gather(const T * rows, const Indices & chosen, size_t width, size_t stride) const {
        std::vector<T> values(chosen.size() * width);
        for (size_t first = 0, end = 0; first < chosen.size(); first = end) {
            do {
                ++end;
            } while (end < chosen.size() && chosen[end] == chosen[end - 1] + 1);
            const std::vector<T> run = read(rows + chosen[first] * stride, (end - first - 1) * stride + width);
            for (size_t i = first; i < end; ++i) {
                std::copy_n(&run[(i - first) * stride], width, &values[i * width]);
            }
        }
        return values;
    }

    // The chosen values of one row.
    Row pick(const float * rows, size_t index, int width, const Indices & chosen) const {
        const std::vector<float> values = gather(rows + index * width, chosen, 1, 1);
        return {values.begin(), values.end()};
    }

private:
    Read read_;
};

} // namespace flashrt::reference
