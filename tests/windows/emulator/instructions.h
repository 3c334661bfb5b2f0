// Inline PTX. The build turns each `asm` statement into a call of what `instruction` finds for its text.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

namespace emulator {

template <typename To, typename From>
To as(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof(to));
    return to;
}

template <typename T>
uint64_t operand(T value) {
    if constexpr (std::is_same_v<T, float>) {
        return as<uint32_t>(value);
    } else {
        return uint64_t(value);
    }
}

// A statement's operands, in their order.
struct Operands {
    void * const * outputs;
    int output_count;
    const uint64_t * in;

    template <typename T = uint32_t>
    T & out(int index) const {
        return *static_cast<T *>(outputs[index]);
    }
};

using Instruction = void (*)(Operands);

// Ends the process if the text has none that is known.
Instruction instruction(const std::string & text);

// Each of these returns null for a text of another kind.
Instruction copy_instruction(const std::string & text);
Instruction matrix_instruction(const std::string & text);

struct Pattern {
    const char * regex;
    Instruction run;
};

// The first that a part of the text matches, or null.
Instruction search(const std::string & text, std::initializer_list<Pattern> patterns);

// A place in shared memory, static or dynamic. It must be a multiple of `alignment`.
char * shared_at(uint32_t address, int alignment = 1);

// Where the 128-byte swizzle keeps an address.
constexpr uint32_t swizzle(uint32_t address) {
    return address ^ (address >> 3 & 0x70);
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors);
float from_e4m3(uint8_t code);
uint8_t to_e4m3(float value); // saturates

} // namespace emulator
