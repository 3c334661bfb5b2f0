#include "reference/weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"

namespace flashrt::reference {
namespace {

// For each weight of a format with integer codes.
struct Ladder {
    std::vector<float> steps, middles; // no middles where they are zero
};

// What ggml decodes once `edit` has given every weight the same code.
template <typename Block, typename Edit>
std::vector<float> decode_edited(ggml_type type, const std::vector<uint8_t> & bytes, Edit edit) {
    std::vector<Block> blocks(bytes.size() / sizeof(Block));
    std::memcpy(blocks.data(), bytes.data(), bytes.size());
    std::for_each(blocks.begin(), blocks.end(), edit);
    return decode(type, blocks.data(), blocks.size() * ggml_blck_size(type));
}

template <typename Bytes>
void fill(Bytes & bytes, int byte) {
    std::memset(bytes, byte, sizeof(bytes));
}

void set_codes(block_q4_K & block, int code) {
    fill(block.qs, 0x11 * code);
}

void set_codes(block_q5_K & block, int code) {
    fill(block.qs, 0x11 * (code % 16));
    fill(block.qh, 0xff * (code / 16));
}

template <typename Block>
Ladder ladder_with_minima(ggml_type type, const std::vector<uint8_t> & bytes, int middle) {
    return {decode_edited<Block>(type, bytes, [](Block & block) { set_codes(block, 1), block.data.data.dmin = 0; }),
            decode_edited<Block>(type, bytes, [&](Block & block) { set_codes(block, middle); })};
}

Ladder ladder_of(ggml_type type, const std::vector<uint8_t> & bytes) {
    switch (type) {
    case GGML_TYPE_Q8_0:
        return {decode_edited<block_q8_0>(type, bytes, [](auto & block) { fill(block.qs, 1); })};
    case GGML_TYPE_Q6_K: // 33, in nibbles and pairs of bits
        return {
            decode_edited<block_q6_K>(type, bytes, [](auto & block) { fill(block.ql, 0x11), fill(block.qh, 0xaa); })};
    case GGML_TYPE_Q4_K:
        return ladder_with_minima<block_q4_K>(type, bytes, 8);
    case GGML_TYPE_Q5_K:
        return ladder_with_minima<block_q5_K>(type, bytes, 16);
    default:
        return {};
    }
}

// Not by way of a float, which would round twice.
double nearest_bf16(double x) {
    int exponent;
    const double fraction = std::frexp(x, &exponent);
    return std::ldexp(std::nearbyint(256 * fraction) / 256, exponent);
}

} // namespace

std::vector<float> decode(ggml_type type, const void * data, size_t count) {
    std::vector<float> values(count);
    if (type == GGML_TYPE_F32) {
        std::copy_n(static_cast<const float *>(data), count, values.begin());
    } else {
        ggml_get_type_traits(type)->to_float(data, values.data(), count);
    }
    return values;
}

std::vector<float> rounded_weights(ggml_type type, const std::vector<uint8_t> & bytes, size_t count) {
    std::vector<float> weights = decode(type, bytes.data(), count);
    const auto [steps, middles] = ladder_of(type, bytes);
    for (size_t i = 0; i < count && type != GGML_TYPE_F32; ++i) {
        double weight = weights[i];
        if (!steps.empty() && steps[i] != 0) {
            const double middle = middles.empty() ? 0 : middles[i];
            weight = nearest_bf16(middle) + std::nearbyint((weight - middle) / steps[i]) * nearest_bf16(steps[i]);
        }
        weights[i] = nearest_bf16(weight);
    }
    return weights;
}

} // namespace flashrt::reference
