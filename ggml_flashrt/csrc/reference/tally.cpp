#include "reference/tally.h"

#include <cfloat>
#include <cmath>
#include <cstdio>

#include "ggml.h"

namespace flashrt::reference {

constexpr double kAbsolute = 1e-4, kRelative = 2e-3;

// `allowed(i, largest)` is the most by which value i may be off. What is not finite is always bad.
template <typename Allowed>
static void judge(Tally & tally, const Row & got, const Row & want, Allowed allowed) {
    GGML_ASSERT(got.size() == want.size());
    double largest = FLT_MIN;
    for (double value : want) {
        largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
    }
    for (size_t i = 0; i < want.size(); ++i) {
        const double error = std::abs(got[i] - want[i]);
        const bool finite = std::isfinite(error);
        tally.count(finite && error <= allowed(i, largest));
        tally.unmeasured |= !finite;
        tally.worst = finite ? std::max(tally.worst, error / largest) : tally.worst;
    }
}

void Tally::compare(const Row & got, const Row & want, const Row & slack) {
    judge(*this, got, want, [&](size_t i, double) {
        return std::max(kAbsolute, kRelative * std::abs(want[i])) + (slack.empty() ? 0 : slack[i]);
    });
}

void Tally::compare_to_largest(const Row & got, const Row & want, double limit) {
    judge(*this, got, want, [&](size_t, double largest) { return limit * largest; });
}

std::string Tally::text() const {
    char error[16];
    std::snprintf(error, sizeof error, "%.2e", unmeasured ? INFINITY : worst);
    return "checked " + std::to_string(checked) + " worst " + error +
           (flips ? " flips " + std::to_string(*flips) : "") + " bad " + std::to_string(bad);
}

} // namespace flashrt::reference
