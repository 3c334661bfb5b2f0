#include "runtime/fp8_copies.h"

#include <map>
#include <mutex>

#include "core/check.h"
#include "core/scratch.h"
#include "kernels/matmul/fp8.h"
#include "match/parts.h"

namespace flashrt::fp8 {
namespace {

struct Copy {
    uint8_t * data;
    size_t bytes;
};

// Never destroyed, since a program may free its models while it exits.
struct Registry {
    std::mutex mutex;
    std::map<const ggml_backend_buffer *, std::map<std::pair<const void *, float>, Copy>> buffers;
} & registry = *new Registry;

} // namespace

const uint8_t * copy_of(const Queue & queue, Tensor weight, const Fp8Product & product) {
    const std::lock_guard lock(registry.mutex);
    Copy & copy = registry.buffers[weight->buffer][{weight->data, product.weight_inverse}];
    const Weights matrix = weights_of(weight);
    constexpr size_t kRoomToLeave = size_t(512) << 20;
    if (!copy.data && (copy.data = static_cast<uint8_t *>(try_to_allocate(copy_bytes(matrix), kRoomToLeave)))) {
        copy.bytes = copy_bytes(matrix);
        CopyArgs args{matrix, product.weight_inverse, copy.data};
        launch(queue, configure(args, queue.device), args);
        check(cudaStreamSynchronize(queue.stream), "rounding weights to FP8");
    }
    return copy.data;
}

void drop_copies(const ggml_backend_buffer * buffer) {
    const std::lock_guard lock(registry.mutex);
    if (const auto dropped = registry.buffers.extract(buffer)) {
        for (const auto & [weight, copy] : dropped.mapped()) {
            cudaFree(copy.data);
        }
    }
}

size_t copied_bytes() {
    const std::lock_guard lock(registry.mutex);
    size_t bytes = 0;
    for (const auto & [buffer, copies] : registry.buffers) {
        for (const auto & [weight, copy] : copies) {
            bytes += copy.bytes;
        }
    }
    return bytes;
}

} // namespace flashrt::fp8
