// How stock splits attention's cells. That follows from the occupancy of its compiled kernels, so it is read off
// their launches.
#pragma once

#include <array>
#include <map>

#include "kernels/attention/attention.h"
#include "match/tensors.h"
#include "runtime/flashrt.h"

namespace flashrt {

class StockSplitting {
public:
    explicit StockSplitting(const flashrt_host & host) : host_(host) {}

    // Of no form if stock runs a kernel whose bits we do not have.
    Splitting of(Tensor node, const AttentionArgs & args);

private:
    flashrt_host host_;
    std::map<std::array<int, 7>, Splitting> known_;
};

} // namespace flashrt
