// The scalar instructions, and barriers.
#include "emulator/instructions.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <regex>

#include "emulator/threads.h"

namespace emulator {

Instruction search(const std::string & text, std::initializer_list<Pattern> patterns) {
    for (const Pattern & pattern : patterns) {
        if (std::regex_search(text, std::regex(pattern.regex))) {
            return pattern.run;
        }
    }
    return nullptr;
}

template <bool kLeast>
static void keep_extreme(Operands o) {
    const float other = as<float>(uint32_t(o.in[0]));
    float & own = o.out<float>(0);
    own = std::isnan(other) || (kLeast ? other < own : other > own) ? other : own;
}

Instruction instruction(const std::string & text) {
    const Instruction scalar =
        search(text, {{"^(griddepcontrol|prefetch|cp.async.bulk.prefetch|fence.proxy|setmaxnreg)", [](Operands) {}},
                      {"elect.sync", [](Operands o) { exchange({}), o.out(0) = threadIdx.x % 32 == 0; }},
                      {"^barrier.sync 2,", [](Operands o) { meet(2, o.in[0], false); }},
                      {"^barrier.sync %0,", [](Operands o) { meet(o.in[0], o.in[1], false); }},
                      {"^prmt.b32", [](Operands o) { o.out(0) = permute_bytes(o.in[0], o.in[1], o.in[2]); }},
                      {"^min.NaN.f32", keep_extreme<true>},
                      {"^max.NaN.f32", keep_extreme<false>},
                      {"^rcp.approx", [](Operands o) { o.out<float>(0) = 1 / as<float>(uint32_t(o.in[0])); }}});
    for (Instruction found : {scalar, copy_instruction(text), matrix_instruction(text)}) {
        if (found) {
            return found;
        }
    }
    fault(("this instruction is not emulated: " + text).c_str());
}

char * shared_at(uint32_t address, int alignment) {
    if (address % alignment) {
        fault("an address in shared memory is misaligned");
    }
    return shared_memory() + int32_t(address);
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i, selectors >>= 4) {
        const int8_t chosen = (uint64_t(high) << 32 | low) >> 8 * (selectors & 7);
        bytes |= uint32_t(uint8_t(selectors & 8 ? chosen >> 7 : chosen)) << 8 * i;
    }
    return bytes;
}

static const std::array<float, 128> kMagnitudes = [] {
    std::array<float, 128> all;
    for (int code = 0; code < 127; ++code) {
        all[code] = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
    }
    all[127] = NAN;
    return all;
}();

float from_e4m3(uint8_t code) {
    return code & 128 ? -kMagnitudes[code & 127] : kMagnitudes[code];
}

uint8_t to_e4m3(float value) {
    const float size = std::abs(value);
    const int above = std::lower_bound(&kMagnitudes[1], &kMagnitudes[126], size) - &kMagnitudes[0];
    const float middle = (kMagnitudes[above - 1] + kMagnitudes[above]) / 2;
    const int code = std::isnan(value) ? 127 : above - (size < middle || (size == middle && above % 2));
    return code | std::signbit(value) << 7;
}

} // namespace emulator
