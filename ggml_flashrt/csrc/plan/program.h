// A row program: a short list of steps, which each value of a tensor goes through.
//
// The steps work on one current value. A `load` also holds the value that it replaces, for a later step's operand.
#pragma once

#include <cstdint>

#include "plan/rows.h"

namespace flashrt {

// What a step reads for value i: from run i / run, its value i % run.
struct RowOperand {
    const float * data = nullptr; // null for the held value
    int run = 0;
    int stride = 0;                  // between runs, in values
    bool spread = false;             // one value stands for a whole run
    const int32_t * picks = nullptr; // the place of each run; optional
};

struct RowStep {
    enum Op {
        load,
        add,
        mul,
        mul_add, // with the operand of the `add` that follows, and one rounding
        scale,
        norm,   // RMS, over rows of the program's width
        rotate, // Hadamard's transform, over runs of `size`
        silu,
        sigmoid,
        tanh,
    };

    Op op = load;
    RowOperand operand;
    Affine affine; // of `scale`; `rotate` has a factor, and `norm` its epsilon as the offset
    int size = 0;
};

struct RowsPlan {
    static constexpr int kMostSteps = 16, kMostRotated = 128;

    int values = 0;
    int width = 0; // of the norms; zero if there are none
    float * out = nullptr;
    bool overwrites_operand = false; // other than value for value
    int count = 0;
    RowStep steps[kMostSteps];

    void add(const RowStep & step) { steps[count++] = step; }
    void add_norm(float eps) { add({RowStep::norm, {}, {1, eps}}); }
    RowOperand whole(const float * data) const { return {data, values}; }
};

} // namespace flashrt
