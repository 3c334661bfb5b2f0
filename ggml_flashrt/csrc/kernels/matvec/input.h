// The input row of the one-token kernels.
#pragma once

#include "kernels/formats/list.h"
#include "plan/rows.h"

namespace flashrt::one_token {

using formats::InputForm;

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

constexpr int input_bytes(InputForm form, int values) {
    return values / kBlockValues * formats::input_block_bytes(form);
}

// A row in each of the forms that its products want, one after another.
struct InputLayout {
    struct Copy {
        InputForm form;
        int offset;
    };

    Copy copies[formats::kInputForms] = {};
    int count = 0, bytes = 0;

    // The offset of the copy that these weights read, which is added if need be.
    constexpr int place(const Weights & weights) {
        const InputForm form = formats::geometry(weights.format).input;
        for (int i = 0; i < count; ++i) {
            if (copies[i].form == form) {
                return copies[i].offset;
            }
        }
        copies[count] = {form, bytes};
        bytes += input_bytes(form, weights.width);
        return copies[count++].offset;
    }
};

// `x`, normed or not, unless an earlier kernel has `prepared` it.
struct Input {
    const float * x = nullptr;
    int width = 0;
    Norm norm;
    float * normed = nullptr; // where the graph wants the normed row; optional
    const char * prepared = nullptr;
    InputLayout layout;
};

} // namespace flashrt::one_token
