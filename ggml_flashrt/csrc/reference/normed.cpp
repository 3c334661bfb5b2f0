// A norm, its projections, and what follows them head by head.
#include <bitset>
#include <cmath>

#include "reference/steps.h"

namespace flashrt::reference {
namespace {

// Where a token's heads go.
struct Place {
    Indices positions; // one, or one for each axis
    int64_t cache_row = 0;
};

// The device forms its angles with stock's fast math. Products and the range reduction cost 2^-21 of the angle. The
// logarithm of `theta_scale` is off by up to 2^-22, which the pair's index multiplies. Sine and cosine add 1e-6.
double angle_error(double theta, int pair) {
    return std::abs(theta) * (0x1p-21 + pair * 0x1p-22 * std::log(2.0)) + 1e-6;
}

// Turns every head of `x`. Returns how far the device's angles may move each value.
Row rotate(const Memory & memory, const Rope & rope, const Indices & positions, int head_size, Row & x) {
    const int pairs = rope.dims / 2;
    const Row factors = memory.row(rope.freq_factors, 0, pairs);
    const double gain = rope.attn_factor * (rope.ext_factor != 0 ? 1 - 0.1 * std::log(double(rope.freq_scale)) : 1);
    Row slack(x.size());
    for (int pair = 0; pair < pairs; ++pair) {
        const int position = positions[rope.tokens ? rope.axis_of(pair) : 0];
        const double plain =
            position * std::pow(double(rope.theta_scale), pair) / (factors.empty() ? 1 : factors[pair]);
        const double along = (pair - double(rope.ramp[0])) / std::max(0.001, double(rope.ramp[1]) - rope.ramp[0]);
        // A graph with no YaRN may give zeros for its terms, and then the ramp is not a number.
        const double unscaled = rope.ext_factor * (1 - std::fmin(std::fmax(along, 0.0), 1.0));
        const double theta = plain * (unscaled + (1 - unscaled) * rope.freq_scale);
        const double cosine = gain * std::cos(theta), sine = gain * std::sin(theta);
        for (size_t head = 0; head < x.size(); head += head_size) {
            const size_t a = head + (rope.neox ? pair : 2 * pair), b = a + (rope.neox ? pairs : 1);
            const double first = x[a], second = x[b];
            x[a] = first * cosine - second * sine;
            x[b] = first * sine + second * cosine;
            slack[a] = slack[b] = std::hypot(x[a], x[b]) * angle_error(theta, pair);
        }
    }
    return slack;
}

// Multiplies each run of `size` values by Hadamard's matrix. A slack spreads over its run.
void transform(int size, Row & x, Row & slack) {
    const Row before = x, slack_before = slack;
    for (size_t i = 0; i < x.size(); ++i) {
        x[i] = slack[i] = 0;
        for (size_t j = i - i % size, end = j + size; j < end; ++j) {
            x[i] += (std::bitset<16>(i % size & j % size).count() % 2 ? -1 : 1) * before[j] / std::sqrt(size);
            slack[i] += slack_before[j] / std::sqrt(size);
        }
    }
}

// Adds what storing may cost. Rounding to F16 costs at most 2^-11 of a value, which the usual rule allows. Q8_0 may
// cost half a step, and Q4_0 a whole one where it clamps.
void allow_storing(CacheType type, const Row & x, Row & slack) {
    const size_t block = ggml_blck_size(type);
    const double share = type == GGML_TYPE_BF16   ? 0x1p-8
                         : type == GGML_TYPE_Q8_0 ? 0.5 / 127
                         : type == GGML_TYPE_Q4_0 ? 1.0 / 8
                                                  : 0;
    for (size_t first = 0; first < x.size(); first += block) {
        double amax = 0;
        for (size_t i = first; i < first + block; ++i) {
            amax = std::max(amax, std::abs(x[i]) + slack[i]);
        }
        for (size_t i = first; i < first + block; ++i) {
            slack[i] += amax * share;
        }
    }
}

Row stored_heads(const Memory & memory, const HeadOps & ops, int token, const Place & place, int width) {
    if (!ops.cache_rows) {
        return memory.row(static_cast<const float *>(ops.out), token, width);
    }
    const std::vector<char> bytes =
        memory.read(static_cast<const char *>(ops.out) + place.cache_row * ops.cache_row_bytes,
                    ggml_row_size(ops.cache_type, width));
    const std::vector<float> values = decode(ops.cache_type, bytes.data(), width);
    return {values.begin(), values.end()};
}

void check_heads(const Memory & memory, Tally & tally, const HeadOps & ops, int token, const Place & place,
                 const Row & product) {
    Row want;
    for (auto head = product.begin(); head != product.end(); head += ops.head_size + ops.gap) {
        want.insert(want.end(), head, head + ops.head_size);
    }
    want = normalize(memory, ops.norm, want, ops.head_size);
    if (ops.bare_norm) {
        divide_by_rms(want, ops.head_size, ops.norm.eps);
    }
    Row slack = rotate(memory, ops.rope, place.positions, ops.head_size, want);
    if (ops.rotation) {
        transform(ops.rotation, want, slack);
    }
    allow_storing(ops.cache_type, want, slack);
    tally.compare(stored_heads(memory, ops, token, place, want.size()), want, slack);
}

} // namespace

TokenCheck prepare_token(const Memory & memory, const NormedPlan & plan, int token) {
    const int width = plan.matrices[0].width;
    const Row normed = normalize(memory, plan.norm, plan.shift, memory.row(plan.x, token, width));
    std::vector<Place> places;
    for (const HeadOps & ops : plan.heads.ops) {
        places.push_back({{}, ops.cache_rows ? memory.read(ops.cache_rows + token, 1)[0] : 0});
        for (int axis = 0; ops.rope.positions && axis < 4; ++axis) {
            places.back().positions.push_back(memory.read(ops.rope.positions + token + axis * ops.rope.tokens, 1)[0]);
        }
    }
    return [=](Inspection & inspection) {
        const Memory & memory = inspection.memory;
        const Trace & trace = inspection.trace;
        Report & report = inspection.report;
        // Where the graph wants a value, look there, and not where the trace says.
        const Row exact = memory.row(plan.normed ? plan.normed : trace.input.exact, token, width);
        report("norm").compare(exact, normed);
        const Row in = check_rounding(inspection, "rounding", exact, trace.input.staged, token);
        const auto product = [&](int i) {
            return !plan.has_heads    ? static_cast<float *>(plan.heads.ops[i].out)
                   : plan.products[i] ? plan.products[i]
                                      : const_cast<float *>(trace.products[i]);
        };
        for (int i = 0; i < 3; ++i) {
            const std::string number = std::to_string(i + 1);
            if (plan.matrices[i].data) {
                check_product(inspection, report("product-" + number), plan.matrices[i], 0, in, {product(i)}, token);
            }
            if (const int source = plan.sources[i]; plan.has_heads && plan.heads.ops[i].out) {
                check_heads(memory, report("heads-" + number, true), plan.heads.ops[i], token, places[i],
                            memory.row(product(source), token, plan.matrices[source].rows));
            }
        }
    };
}

} // namespace flashrt::reference
