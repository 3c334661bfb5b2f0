#include "runtime/fp8_products.h"

#include <utility>
#include <vector>

#include "core/check.h"
#include "core/fnv.h"
#include "core/fp8.h"
#include "core/scratch.h"
#include "ggml-impl.h"
#include "kernels/matmul/fp8.h"
#include "runtime/audit_device.h"
#include "runtime/fp8_copies.h"

namespace flashrt::fp8 {

Products::Products(const Switches & switches) : path_(switches.fp8_file), keeps_copies_(!switches.no_cache) {
    try {
        scales_ = path_.empty() ? scales_ : read_scales(path_);
    } catch (const std::exception & error) {
        refuse(error.what());
    }
}

Products::~Products() {
    if (!saturated_) {
        return;
    }
    std::vector<unsigned long long> counts(scales_.size());
    cudaMemcpy(counts.data(), saturated_, counts.size() * sizeof(counts[0]), cudaMemcpyDeviceToHost);
    cudaFree(saturated_);
    unsigned long long total = 0;
    auto count = counts.begin();
    for (auto entry = scales_.begin(); entry != scales_.end(); ++entry, total += *count++) {
        if (*count) {
            GGML_LOG_INFO("frt-fp8 %s saturated=%llu\n", entry->first.c_str(), *count);
        }
    }
    GGML_LOG_WARN("flashrt: %llu values saturated in FP8, and the copies of weights take %.1f MiB\n", total,
                  copied_bytes() / 1048576.0);
}

void Products::refuse(const std::string & reason) {
    std::fprintf(stderr, "flashrt: FP8 is off, since FRT_FP8=%s is refused: %s\n", path_.c_str(), reason.c_str());
    refused_ = true;
}

static uint64_t fingerprint(const Queue & queue, Tensor weight) {
    const size_t size = std::min(ggml_nbytes(weight), kFingerprintBytes);
    const auto bytes = device_memory(queue).read(data_of<uint8_t>(weight) + (ggml_nbytes(weight) - size) / 2, size);
    return fnv1a(bytes.data(), size);
}

std::optional<Fp8Product> Products::prepare(const Queue & queue, Tensor weight) {
    const auto entry = scales_.find(weight->name);
    const Scales & scales = entry->second;
    if (fingerprint(queue, weight) != scales.fingerprint) {
        refuse("it is for another model, whose " + entry->first + " differs");
        return {};
    }
    if (const size_t bytes = scales_.size() * sizeof(*saturated_);
        !saturated_ && (saturated_ = static_cast<unsigned long long *>(try_to_allocate(bytes, 0)))) {
        check(cudaMemsetAsync(saturated_, 0, bytes, queue.stream), "clearing the counts of saturated values");
    }
    Fp8Product product{inverse(scales.weight), alpha(scales.input, scales.weight)};
    if (!saturated_ || (keeps_copies_ && !(product.copy = copy_of(queue, weight, product)))) {
        if (!std::exchange(said_no_room_, true)) {
            std::fprintf(stderr, "flashrt: no GPU memory for FP8 copies, so some products stay in 16 bits\n");
        }
        return {};
    }
    product.input = {inverse(scales.input), saturated_ + std::distance(scales_.begin(), entry)};
    return product;
}

const Fp8Product * Products::find(const Queue & queue, Tensor weight) {
    if (refused_ || !scales_.count(weight->name) || !can_copy(weight->type) || weight->ne[0] % kBlockValues) {
        return nullptr;
    }
    auto known = known_.find({weight->name, weight->data});
    if (known == known_.end()) {
        if (is_capturing(queue.stream)) {
            return nullptr;
        }
        known = known_.insert({{weight->name, weight->data}, prepare(queue, weight)}).first;
    }
    return known->second ? &*known->second : nullptr;
}

} // namespace flashrt::fp8
