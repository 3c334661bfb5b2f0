// The rules that make a value bad, and the count for one stage.
#pragma once

#include <optional>
#include <string>

#include "reference/memory.h"

namespace flashrt::reference {

struct Tally {
    long checked = 0, bad = 0;
    double worst = 0;          // the largest finite difference, relative to the largest value wanted in its row
    bool unmeasured = false;   // a value was not finite
    std::optional<long> flips; // only for a rounding

    // A value is bad when it is off by more than 1e-4 and by more than 0.2%, after its own `slack`, if any.
    void compare(const Row & got, const Row & want, const Row & slack = {});

    // A value is bad when it is off by more than `limit` times the largest value wanted. 0 asks for equality.
    void compare_to_largest(const Row & got, const Row & want, double limit);

    void count(bool good) {
        ++checked;
        bad += !good;
    }

    // "checked N worst E bad N", with "flips N" before "bad" for a rounding.
    std::string text() const;
};

} // namespace flashrt::reference
