#include "core/scratch.h"

#include <algorithm>
#include <fstream>
#include <string>

#include "core/carver.h"
#include "core/check.h"

namespace flashrt {

constexpr size_t kMiB = size_t(1) << 20;

// Where the GPU shares the host's memory, CUDA counts the page cache as taken, and a mapped model fills that.
static size_t available_bytes() {
    size_t free, total;
    int device, integrated;
    check(cudaMemGetInfo(&free, &total), "asking for free GPU memory");
    check(cudaGetDevice(&device), "asking for the GPU");
    check(cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, device), "describing the GPU");
    if (integrated) {
        std::ifstream fields("/proc/meminfo");
        for (std::string name; fields >> name;) {
            if (size_t kibibytes; name == "MemAvailable:" && fields >> kibibytes) {
                return kibibytes << 10;
            }
        }
    }
    return free;
}

void * try_to_allocate(size_t bytes, size_t room) {
    void * data = nullptr;
    if (bytes + room <= available_bytes() && cudaMalloc(&data, bytes) != cudaSuccess) {
        cudaGetLastError(); // or the host's next check would report it
        return nullptr;
    }
    return data;
}

bool is_capturing(CUstream_st * stream) {
    cudaStreamCaptureStatus status;
    check(cudaStreamIsCapturing(stream, &status), "asking about graph capture");
    return status != cudaStreamCaptureStatusNone;
}

Scratch::~Scratch() {
    for (const Block & block : blocks_) {
        cudaFree(block.data);
    }
}

size_t Scratch::held_bytes() const {
    size_t bytes = 0;
    for (const Block & block : blocks_) {
        bytes += block.bytes;
    }
    return bytes;
}

void Scratch::note_weights(const void * buffer, size_t bytes) {
    if (weight_buffers_.insert(buffer).second) {
        weight_bytes_ += bytes;
    }
}

char * Scratch::reserve(size_t bytes, CUstream_st * stream) {
    constexpr size_t kCounterBytes = Carver::kCounters * sizeof(unsigned);
    const bool capturing = is_capturing(stream);
    if (blocks_.empty() || kCounterBytes + bytes > blocks_.back().bytes) {
        if (capturing || !grow(kCounterBytes + bytes)) {
            return nullptr;
        }
        check(cudaMemsetAsync(blocks_.back().data, 0, kCounterBytes, stream), "clearing the counters");
    }
    blocks_.back().captured |= capturing;
    return blocks_.back().data + kCounterBytes;
}

bool Scratch::grow(size_t bytes) {
    size_t step = 2 * kMiB;
    while (step < std::min(bytes, 32 * kMiB)) {
        step *= 2;
    }
    bytes = round_up(std::max(bytes, step), step);
    const bool replaces = !blocks_.empty() && !blocks_.back().captured;
    const size_t kept = held_bytes() - (replaces ? blocks_.back().bytes : 0);
    const bool allowed = kept + bytes <= std::max(256 * kMiB, weight_bytes_ / 20);
    char * data = allowed ? static_cast<char *>(try_to_allocate(bytes, bytes + 64 * kMiB)) : nullptr;
    if (!data) {
        return false;
    }
    if (replaces) {
        release_(blocks_.back().data); // waits for the kernels that use it
        blocks_.pop_back();
    }
    blocks_.push_back({data, bytes, false});
    return true;
}

} // namespace flashrt
