// A recurrent mixer. For each token, one norm's columns go through all steps of its sequence up to that token.
#include <cmath>
#include <numeric>

#include "reference/steps.h"

namespace flashrt::reference {
namespace {

constexpr int kKeySize = RecurrentPlan::kKeySize, kTaps = RecurrentPlan::kTaps, kPast = kTaps - 1;

using Rows = std::vector<Row>;

Row part_of(const Memory & memory, const float * from, int count) {
    return memory.row(from, 0, count);
}

// The columns that are checked, and the channels that they read: queries, keys, then values.
struct Sample {
    int sequence, steps, first_column;
    Indices channels;

    Sample(const RecurrentPlan & plan, int token)
        : sequence(token / plan.steps()), steps(token % plan.steps() + 1),
          first_column((token * 7 + 3) % (plan.columns() / plan.norm_width) * plan.norm_width) {
        for (int column = first_column; column < first_column + plan.norm_width; column += plan.head_size) {
            const int group = plan.group_of(column / plan.head_size) * kKeySize;
            for (const auto & [first, count] : {std::pair{plan.first_query + group, kKeySize},
                                                {plan.first_key + group, kKeySize},
                                                {plan.first_value + column, plan.head_size}}) {
                channels.resize(channels.size() + count);
                std::iota(channels.end() - count, channels.end(), first);
            }
        }
    }
};

// Each step's sampled channels and its heads' rates and strengths, and the last step's gate.
struct Inputs {
    Rows mixed, rates, strengths;
    Row gate;

    Inputs(const Memory & memory, const RecurrentPlan & plan, const Sample & sample, const Slab * slabs) {
        const auto at = [&](int input, int step) {
            const Slab & slab = slabs[input];
            return slab.data ? slab.data + size_t(sample.sequence * plan.steps() + step) * slab.stride : nullptr;
        };
        for (int step = 0; step < sample.steps; ++step) {
            const Row all = part_of(memory, at(RecurrentPlan::mixed, step), plan.channels());
            mixed.emplace_back();
            for (int channel : sample.channels) {
                mixed.back().push_back(all[channel]);
            }
            rates.push_back(part_of(memory, at(RecurrentPlan::rate, step), plan.heads));
            strengths.push_back(part_of(memory, at(RecurrentPlan::strength, step), plan.heads));
        }
        gate = part_of(memory, at(RecurrentPlan::gate, sample.steps - 1) + sample.first_column, plan.norm_width);
    }
};

// The sampled part of a sequence's memory.
struct State {
    Row history, columns;

    // A null row is zeros.
    State(const Memory & memory, const RecurrentPlan & plan, const Sample & sample, const float * history_row,
          const float * state_row) {
        const Row all = history_row ? part_of(memory, history_row, plan.history.width) : Row(plan.history.width);
        for (int channel : sample.channels) {
            history.insert(history.end(), &all[kPast * channel], &all[kPast * channel] + kPast);
        }
        const int count = plan.norm_width * kKeySize;
        columns = state_row ? part_of(memory, state_row + sample.first_column * kKeySize, count) : Row(count);
    }
};

double silu(double x) {
    return x * sigmoid(x);
}

// Takes `state` through the steps, and returns what the last query reads.
Row walk(const Memory & memory, const RecurrentPlan & plan, const Sample & sample, const Inputs & inputs,
         State & state) {
    const bool mamba = plan.kind == RecurrentPlan::mamba;
    const Row taps = part_of(memory, plan.taps, kTaps * plan.channels());
    const Row tap_bias = plan.tap_bias ? part_of(memory, plan.tap_bias, plan.channels()) : Row(plan.channels());
    const Row bias = part_of(memory, plan.rate_bias, plan.heads), decay = part_of(memory, plan.decay, plan.heads);
    const Row skip = part_of(memory, plan.skip, plan.heads);
    Row read(plan.norm_width), convolved(sample.channels.size());
    for (int step = 0; step < sample.steps; ++step) {
        for (size_t i = 0; i < convolved.size(); ++i) {
            double * const past = &state.history[kPast * i];
            const double * const weights = &taps[kTaps * sample.channels[i]];
            const double x = inputs.mixed[step][i];
            convolved[i] = silu(std::inner_product(past, past + kPast, weights, x * weights[kPast]) +
                                tap_bias[sample.channels[i]]);
            std::copy(past + 1, past + kPast, past);
            past[kPast - 1] = x;
        }
        for (int first = 0; first < plan.norm_width; first += plan.head_size) {
            const int head = (sample.first_column + first) / plan.head_size;
            const double * const channels = &convolved[first / plan.head_size * (2 * kKeySize + plan.head_size)];
            Row both(channels, channels + 2 * kKeySize);
            if (!mamba) {
                divide_by_rms(both, kKeySize, plan.unit_eps);
                std::for_each(both.begin(), both.end(), [&](double & x) { x *= plan.unit_scale; });
            }
            const double *query = both.data(), *key = query + kKeySize;
            const double x = inputs.rates[step][head] + bias[head],
                         rate = std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)));
            const double kept = std::exp(rate * decay[head]);
            for (int c = 0; c < plan.head_size; ++c) {
                double * const column = &state.columns[(first + c) * kKeySize];
                const double value = channels[2 * kKeySize + c];
                const double change = mamba ? value * rate
                                            : sigmoid(inputs.strengths[step][head]) *
                                                  (value - kept * std::inner_product(key, key + kKeySize, column, 0.0));
                for (int i = 0; i < kKeySize; ++i) {
                    column[i] = kept * column[i] + change * key[i];
                }
                const double found = std::inner_product(query, query + kKeySize, column, 0.0);
                read[first + c] = mamba ? found + value * skip[head] : found / std::sqrt(kKeySize);
            }
        }
    }
    return read;
}

// Mamba's gate comes before the norm, and the delta net's after it.
Row finish(const Memory & memory, const RecurrentPlan & plan, const Sample & sample, Row x, const Row & gate) {
    const auto apply_gate = [&](bool now) {
        for (size_t i = 0; now && i < x.size(); ++i) {
            x[i] *= silu(gate[i]);
        }
    };
    apply_gate(plan.kind == RecurrentPlan::mamba);
    const Norm norm{plan.out_norm.weight + sample.first_column % plan.norm_weights, plan.out_norm.eps};
    x = normalize(memory, norm, x, plan.norm_width);
    apply_gate(plan.kind != RecurrentPlan::mamba);
    return x;
}

Inputs check_products(Inspection & inspection, const RecurrentPlan & plan, const Sample & sample, int token,
                      const Row & normed) {
    const Trace & trace = inspection.trace;
    const Row exact = inspection.memory.row(trace.input.exact, token, normed.size());
    inspection.report("norm").compare(exact, normed);
    const Row in = check_rounding(inspection, "rounding", exact, trace.input.staged, token);
    Slab slabs[RecurrentPlan::kInputs];
    for (int i = 0; i < RecurrentPlan::kInputs; ++i) {
        check_product(inspection, inspection.report("product-" + std::to_string(i + 1)), plan.matrices[i], 0,
                      plan.is_precise(i) ? exact : in, {const_cast<float *>(trace.products[i])}, token);
        slabs[i] = {trace.products[i], plan.matrices[i].rows};
    }
    return {inspection.memory, plan, sample, slabs};
}

} // namespace

TokenCheck prepare_token(const Memory & memory, const RecurrentPlan & plan, int token) {
    const Sample sample(plan, token);
    const size_t sequence = sample.sequence, source = memory.read(plan.sources + sequence, 1)[0];
    const auto start_of = [&](const StateRows & rows) {
        const float * row = rows.cache + source * rows.width;
        return row == rows.zeroed ? nullptr : row;
    };
    const State start(memory, plan, sample,
                      plan.gathered ? plan.gathered + sequence * plan.history.width : start_of(plan.history),
                      start_of(plan.state));
    const int width = plan.matrices[0].width;
    const Row normed = normalize(memory, plan.norm, memory.row(plan.x, token, width), width);
    const auto given = plan.x ? std::nullopt : std::optional(Inputs(memory, plan, sample, plan.inputs));
    return [=](Inspection & inspection) {
        const Memory & memory = inspection.memory;
        const Inputs inputs = given ? *given : check_products(inspection, plan, sample, token, normed);
        State state = start;
        const Row want = finish(memory, plan, sample, walk(memory, plan, sample, inputs, state), inputs.gate);
        const float * out = plan.out + size_t(token) * plan.columns() + sample.first_column;
        inspection.report("mixer").compare(part_of(memory, out, plan.norm_width), want);
        if (const int back = plan.steps() - sample.steps; back < plan.snapshots) {
            const auto end_of = [&](const StateRows & rows) {
                return rows.out + sequence * rows.width + back * rows.snapshot_stride;
            };
            const State kept(memory, plan, sample, end_of(plan.history), end_of(plan.state));
            inspection.report("history").compare_to_largest(kept.history, state.history, 0);
            inspection.report("state").compare(kept.columns, state.columns);
        }
    };
}

} // namespace flashrt::reference
