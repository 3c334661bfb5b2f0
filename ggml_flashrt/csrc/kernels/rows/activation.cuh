// The activations of plan/activation.h.
#pragma once

#include "kernels/rows/stock_math.cuh"
#include "plan/activation.h"

namespace flashrt {

// Every gated kind is (up + offset) * gate * sigmoid(gate * (slope + cubic * gate^2)), so an epilogue needs no branch.
class Activator {
public:
    __device__ __forceinline__ explicit Activator(const Activation & activation) : kind_(activation.kind) {
        if (kind_ == Activation::geglu) {
            slope_ = 2 * kGeluSlope;
            cubic_ = 2 * kGeluSlope * kGeluCubic;
        } else if (kind_ == Activation::clamped_swiglu) {
            slope_ = activation.alpha;
            limit_ = activation.limit;
            offset_ = 1.0f;
        }
    }

    __device__ __forceinline__ float operator()(float gate, float up) const {
        gate = at_most(gate, limit_);
        return (at_least(at_most(up, limit_), -limit_) + offset_) *
               (gate * sigmoid(gate * fmaf(cubic_ * gate, gate, slope_)));
    }

    // For a kind that has no up.
    __device__ __forceinline__ float operator()(float gate) const {
        gate = at_least(gate, 0.0f);
        return gate * gate;
    }

    // Any kind, with stock's bits. Its GELU takes the GPU's rough tanh.
    __device__ __forceinline__ float like_stock(float gate, float up) const {
        if (kind_ == Activation::geglu) {
            return up * (0.5f * gate * (1.0f + tanhf(kGeluSlope * gate * fmaf(kGeluCubic * gate, gate, 1.0f))));
        }
        return kind_ == Activation::relu_squared ? (*this)(gate) : (*this)(gate, up);
    }

private:
    static constexpr float kGeluSlope = 0.7978845608f, kGeluCubic = 0.044715f;

    Activation::Kind kind_;
    float slope_ = 1.0f, cubic_ = 0.0f, limit_ = INFINITY, offset_ = -0.0f;
};

} // namespace flashrt
