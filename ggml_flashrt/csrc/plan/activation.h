// What an FFN does between its projections.
#pragma once

namespace flashrt {

// A function of the first projection, the gate. All but the last two multiply it by a second one, up.
struct Activation {
    enum Kind {
        none,
        swiglu,         // up * gate * sigmoid(gate)
        geglu,          // up * GELU(gate), in its form with tanh
        clamped_swiglu, // (up + 1) * gate * sigmoid(alpha * gate), with both held within `limit`
        relu_squared,
        gelu, // only for BF16 weights that are read as they lie
    };

    Kind kind = none;
    float alpha = 0, limit = 0;

    constexpr bool operator==(const Activation & other) const {
        return kind == other.kind && alpha == other.alpha && limit == other.limit;
    }
};

} // namespace flashrt
