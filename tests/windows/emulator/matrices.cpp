// The tensor cores. Each lane works out its own sums. Those of a warpgroup's MMA change only when it is waited for.
#include <array>

#include "emulator/narrow_floats.h"

namespace emulator {
namespace {

struct E4m3 {
    uint8_t code;

    operator float() const { return from_e4m3(code); }
};

// The k values of one row or column: 32 bytes of any type.
template <typename T>
struct Line {
    static constexpr int kValues = 32 / sizeof(T);

    float values[kValues];

    // From words `low` and `high` of the four lanes of a group.
    Line(const Words * lanes, int group, int low, int high) {
        for (int pair = 0; pair < 8; ++pair) {
            const auto both = as<Pair<T>>(lanes[4 * group + pair % 4].of[pair < 4 ? low : high]);
            values[2 * pair] = both.x;
            values[2 * pair + 1] = both.y;
        }
    }

    // From a swizzled tile, in which it is a row, or else a column.
    Line(uint64_t descriptor, int line, bool is_column) {
        if (descriptor >> 62 != 1) {
            fault("only the 128-byte swizzle is emulated");
        }
        const uint32_t start = (descriptor & 0x3fff) << 4, group_bytes = (descriptor >> 32 & 0x3fff) << 4;
        const char * const shared = shared_memory();
        for (int k = 0; k < kValues; ++k) {
            const int row = is_column ? k : line, column = is_column ? line : k;
            const uint32_t at = start + row / 8 * group_bytes + row % 8 * 128 + column * sizeof(T);
            values[k] = *reinterpret_cast<const T *>(shared + swizzle(at));
        }
    }

    float dot(const Line & other) const {
        float sums[8] = {};
        for (int k = 0; k < kValues; ++k) {
            sums[k % 8] += values[k] * other.values[k];
        }
        return ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
    }
};

const Words * exchange_inputs(Operands o, int count) {
    Words own{};
    std::copy_n(o.in, count, own.of);
    return exchange(own);
}

template <typename T>
std::array<Line<T>, 2> own_rows(const Words * lanes) {
    const int group = threadIdx.x % 32 / 4;
    return {Line<T>(lanes, group, 0, 2), Line<T>(lanes, group, 1, 3)};
}

template <typename T, bool kHalfSums>
void multiply(Operands o) {
    const Words * lanes = exchange_inputs(o, 6);
    const auto rows = own_rows<T>(lanes);
    for (int odd = 0; odd < 2; ++odd) {
        const Line<T> column(lanes, threadIdx.x % 4 * 2 + odd, 4, 5);
        for (int lower = 0; lower < 2; ++lower) {
            if constexpr (kHalfSums) {
                half & sum = (&o.out<half>(lower))[odd];
                sum = sum + rows[lower].dot(column);
            } else {
                o.out<float>(2 * lower + odd) += rows[lower].dot(column);
            }
        }
    }
}

template <typename T>
void add_columns(const std::array<Line<T>, 2> & rows, uint64_t columns, bool transposed, float * sums, int count) {
    for (int i = 0; i < count / 2; ++i) {
        const Line<T> column(columns, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, transposed);
        sums[i / 2 * 4 + i % 2] += rows[0].dot(column);
        sums[i / 2 * 4 + i % 2 + 2] += rows[1].dot(column);
    }
}

template <typename T, bool kTransposed>
void multiply_registers(Operands o) {
    defer(mmas, [rows = own_rows<T>(exchange_inputs(o, 4)), columns = o.in[4], sums = &o.out<float>(0),
                 count = o.output_count] { add_columns(rows, columns, kTransposed, sums, count); });
}

template <typename T>
void multiply_shared(Operands o) {
    defer(mmas, [rows = o.in[0], columns = o.in[1], sums = &o.out<float>(0), count = o.output_count] {
        const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
        add_columns<T>({Line<T>(rows, row, false), Line<T>(rows, row + 8, false)}, columns, false, sums, count);
    });
}

// A lane's pair of an 8 x 8 tile. `at(row, column)` gives one value.
template <typename At>
uint32_t own_pair(bool transposed, At at) {
    const int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    const auto value = [&](int i) -> uint32_t { return transposed ? at(pair + i, group) : at(group, pair + i); };
    return value(0) | value(1) << 16;
}

template <bool kTransposed>
void load_tiles(Operands o) {
    const Words * lanes = exchange_inputs(o, 1);
    for (int tile = 0; tile < o.output_count; ++tile) {
        o.out(tile) = own_pair(kTransposed, [&](int row, int column) {
            return reinterpret_cast<const uint16_t *>(shared_at(lanes[8 * tile + row].of[0], 16))[column];
        });
    }
    exchange({}); // all lanes have read before any goes on
}

void transpose_tile(Operands o) {
    const Words * lanes = exchange({o.out(0)});
    o.out(0) = own_pair(
        true, [&](int row, int column) { return uint16_t(lanes[4 * row + column / 2].of[0] >> column % 2 * 16); });
}

} // namespace

Instruction matrix_instruction(const std::string & text) {
    return search(text, {{"^mma.*m16n8k16.*f32.bf16", multiply<nv_bfloat16, false>},
                         {"^mma.*m16n8k16.*f32.f16", multiply<half, false>},
                         {"^mma.*m16n8k16.*col.f16.f16", multiply<half, true>},
                         {"^ldmatrix.*trans", load_tiles<true>},
                         {"^ldmatrix", load_tiles<false>},
                         {"^movmatrix", transpose_tile},
                         {"^wgmma.fence", [](Operands) { exchange({}); }},
                         {"^wgmma.commit_group", [](Operands) { commit(mmas); }},
                         {"^wgmma.wait_group", [](Operands o) { finish(mmas, o.in[0]), exchange({}); }},
                         {R"(^wgmma.*bf16 .*\}, %\d+, 1, 1, 1, 0;)", multiply_registers<nv_bfloat16, false>},
                         {R"(^wgmma.*\.f16 .*\}, %\d+, 1, 1, 1, 0;)", multiply_registers<half, false>},
                         {R"(^wgmma.*\.f16 .*\}, %\d+, 1, 1, 1, 1;)", multiply_registers<half, true>},
                         {R"(^wgmma.*bf16 .*\}, %\d+, %\d+, 1, 1, 1, 0, 0;)", multiply_shared<nv_bfloat16>},
                         {R"(^wgmma.*\.f16 .*\}, %\d+, %\d+, 1, 1, 1, 0, 0;)", multiply_shared<half>},
                         {R"(^wgmma.*e4m3 .*\}, %\d+, %\d+, 1, 1, 1;)", multiply_shared<E4m3>}});
}

} // namespace emulator
