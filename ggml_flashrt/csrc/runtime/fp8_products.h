// Which of a context's products run in FP8, and how many of their inputs saturated.
#pragma once

#include <optional>

#include "core/device.h"
#include "core/switches.h"
#include "match/tensors.h"
#include "plan/weights.h"
#include "runtime/fp8_file.h"

namespace flashrt::fp8 {

class Products {
public:
    // A file that cannot be used is reported, and leaves FP8 off.
    explicit Products(const Switches & switches);
    Products(const Products &) = delete;
    ~Products(); // logs the counts, and what the copies take

    // Null unless this weight's product runs in FP8. The first call for a weight checks it and makes its copy.
    const Fp8Product * find(const Queue & queue, Tensor weight);

private:
    std::optional<Fp8Product> prepare(const Queue & queue, Tensor weight);
    void refuse(const std::string & reason);

    std::string path_;
    bool keeps_copies_, refused_ = false, said_no_room_ = false;
    std::map<std::string, Scales> scales_;
    std::map<std::pair<std::string, const void *>, std::optional<Fp8Product>> known_; // by name and address
    unsigned long long * saturated_ = nullptr; // on the GPU, in the order of `scales_`
};

} // namespace flashrt::fp8
