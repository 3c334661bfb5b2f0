#include "reference/steps.h"

#include <cmath>
#include <numeric>

namespace flashrt::reference {

double dot(const float * weights, const Row & in) {
    return std::inner_product(in.begin(), in.end(), weights, 0.0);
}

double sigmoid(double x) {
    return 1 / (1 + std::exp(-x));
}

void divide_by_rms(Row & x, int width, double eps) {
    for (auto run = x.begin(); run != x.end(); run += width) {
        const double rms = std::sqrt(std::inner_product(run, run + width, run, 0.0) / width + eps);
        std::transform(run, run + width, run, [&](double value) { return value / rms; });
    }
}

Row normalize(const Memory & memory, const Norm & norm, Row x, int width) {
    if (norm.weight) {
        const Row weight = memory.row(norm.weight, 0, width);
        divide_by_rms(x, width, norm.eps);
        for (size_t i = 0; i < x.size(); ++i) {
            x[i] *= weight[i % width];
        }
    }
    return x;
}

Row normalize(const Memory & memory, const Norm & norm, const NormShift & shift, Row x) {
    const int width = x.size();
    const double mean = shift.centers ? std::accumulate(x.begin(), x.end(), 0.0) / width : 0;
    std::transform(x.begin(), x.end(), x.begin(), [&](double value) { return value - mean; });
    x = normalize(memory, norm, x, width);
    const Row bias = memory.row(shift.bias, 0, width);
    std::transform(bias.begin(), bias.end(), x.begin(), x.begin(), std::plus());
    return x;
}

Row check_rounding(Inspection & inspection, const std::string & stage, const Row & exact, const batched::Bf16 * staged,
                   size_t row) {
    const int width = exact.size(), stride = batched::staged_width(width);
    const std::vector<batched::Bf16> bits = inspection.memory.read(staged + row * stride, stride);
    Row got(width), want(width);
    long flips = 0;
    for (int i = 0; i < width; ++i) {
        const ggml_bf16_t stored{bits[inspection.trace.in_order ? i : batched::staged_position(i, inspection.wide)]},
            nearest = ggml_fp32_to_bf16(float(exact[i]));
        got[i] = ggml_bf16_to_fp32(stored);
        want[i] = ggml_bf16_to_fp32(nearest);
        flips += got[i] != want[i];
    }
    Tally & tally = inspection.report(stage);
    tally.compare_to_largest(got, want, 0);
    tally.flips = tally.flips.value_or(0) + flips;
    return got;
}

Row project(const Memory & memory, const Weights & matrix, int expert, const Row & in, const Indices & channels) {
    const size_t row_bytes = ggml_row_size(matrix.format, matrix.width);
    const std::vector<uint8_t> bytes =
        memory.gather(matrix.data + size_t(expert) * matrix.rows * row_bytes, channels, row_bytes, row_bytes);
    const std::vector<float> weights = rounded_weights(matrix.format, bytes, channels.size() * matrix.width);
    const double scale = matrix.scale ? memory.row(matrix.scale, expert, 1)[0] : 1;
    Row out = matrix.bias ? memory.pick(matrix.bias, expert, matrix.rows, channels) : Row(channels.size());
    for (size_t i = 0; i < out.size(); ++i) {
        out[i] += scale * dot(&weights[i * matrix.width], in);
    }
    return out;
}

void check_merge(const Memory & memory, Tally & tally, const Merge & merge, size_t row, int width,
                 const Indices & channels, Row values, const Row & residual) {
    for (size_t i = 0; i < values.size(); ++i) {
        values[i] = merge.scaled ? values[i] * merge.affine.factor + merge.affine.offset : values[i];
        values[i] += merge.residual ? residual[channels[i]] : 0;
    }
    tally.compare(memory.pick(merge.out, row, width, channels), values);
}

void check_product(Inspection & inspection, Tally & tally, const Weights & matrix, int expert, const Row & in,
                   const Merge & merge, size_t row, const Row & residual) {
    const Indices channels = inspection.sampler.channels(matrix.rows);
    check_merge(inspection.memory, tally, merge, row, matrix.rows, channels,
                project(inspection.memory, matrix, expert, in, channels), residual);
}

Indices given_experts(const Memory & memory, const GivenIds & given, int token) {
    return given.ids ? memory.read(given.ids + size_t(token) * given.stride, given.slots) : Indices{0};
}

} // namespace flashrt::reference
