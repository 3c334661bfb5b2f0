// The router: logits, the choice of experts, and their weights.
#pragma once

#include "reference/windows.h"

namespace flashrt::reference {

struct Route {
    Indices experts;
    Row weights;
};

// The token's row as a router with a norm of its own reads it. Empty for any other.
Row router_input(const Memory & memory, const FfnPlan & plan, int token);

// Checks a token's routing from its unrounded normed row, and returns the device's route. That is empty if it names
// an expert that does not exist.
Route check_routing(Inspection & inspection, const FfnPlan & plan, int token, const Row & normed);

} // namespace flashrt::reference
