// How stock splits attention's cells. That follows from the occupancy of its compiled kernels, so it is read off
// their launches.
#pragma once

#include <map>

#include "match/stock_rules.h"
#include "runtime/flashrt.h"

namespace flashrt {

class StockSplitting {
public:
    explicit StockSplitting(const flashrt_host & host) : host_(host) {}

    // Of no form if stock runs a kernel whose bits we do not have.
    Splitting of(Tensor node, const AttentionPlan & args);

private:
    flashrt_host host_;
    std::map<SplittingKey, Splitting> known_;
    bool said_unreadable_ = false;
};

} // namespace flashrt
