// Attention, one query at a time.
#include "reference/attention.h"

#include <cmath>

#include "reference/steps.h"

namespace flashrt::reference {

static std::vector<float> decode_halves(const std::vector<uint16_t> & halves) {
    return decode(GGML_TYPE_F16, halves.data(), halves.size());
}

static std::vector<float> read_mask(const Memory & memory, const AttentionPlan & plan, int sequence) {
    return plan.mask ? decode_halves(memory.read(plan.mask + sequence * plan.mask_stride, plan.cells))
                     : std::vector<float>(plan.cells);
}

std::vector<uint16_t> gather_cache(const Memory & memory, const AttentionPlan & plan, const KvCache & cache,
                                   int sequence) {
    const std::vector<float> mask = read_mask(memory, plan, sequence);
    const Indices rows = memory.read(plan.rows ? plan.rows + size_t(sequence) * plan.cells : nullptr, plan.cells);
    Indices columns, cells;
    for (int column = 0; column < plan.cells; ++column) {
        const int cell = plan.rows ? rows[column] : column;
        if (mask[column] != -INFINITY && cell >= 0) {
            columns.push_back(column);
            cells.push_back(cell);
        }
    }
    std::vector<uint16_t> gathered(size_t(plan.cells) * plan.kv_heads * plan.head_size);
    const size_t head_bytes = ggml_row_size(cache.type, plan.head_size);
    const int together = cache.head_stride == head_bytes ? plan.kv_heads : 1;
    const size_t width = size_t(together) * plan.head_size;
    for (int head = 0; head < plan.kv_heads; head += together) {
        const char * start = cache.data + sequence * cache.sequence_stride + head * cache.head_stride;
        const std::vector<char> stored = memory.gather(start, cells, together * head_bytes, cache.cell_stride);
        const std::vector<float> values = decode(cache.type, stored.data(), cells.size() * width);
        std::vector<uint16_t> halves(values.size());
        ggml_fp32_to_fp16_row(values.data(), halves.data(), values.size());
        for (size_t i = 0; i < columns.size(); ++i) {
            std::copy_n(&halves[i * width], width,
                        &gathered[(size_t(columns[i]) * plan.kv_heads + head) * plan.head_size]);
        }
    }
    return gathered;
}

// `keys` and `values` point at this head's part of the first column.
static Row attend_head(const AttentionPlan & plan, const Row & query, const float * keys, const float * values,
                       const std::vector<float> & mask, double sink) {
    const size_t stride = size_t(plan.kv_heads) * plan.head_size;
    Row scores(plan.cells);
    for (int column = 0; column < plan.cells; ++column) {
        const double score = plan.scale * dot(keys + column * stride, query);
        scores[column] = (plan.cap ? plan.cap * std::tanh(score) : score) + mask[column];
    }
    const double top = std::max(sink, *std::max_element(scores.begin(), scores.end()));
    double total = std::exp(sink - top);
    for (double & score : scores) {
        score = std::exp(score - top);
        total += score;
    }
    Row out(plan.head_size);
    for (int column = 0; column < plan.cells; ++column) {
        for (int i = 0; i < plan.head_size; ++i) {
            out[i] += scores[column] / total * values[column * stride + i];
        }
    }
    return out;
}

TokenCheck prepare_token(const Memory & memory, const AttentionPlan & whole, int token) {
    const int sequence = token / whole.queries;
    AttentionPlan plan = whole; // with this token as its first query
    plan.q += token % whole.queries * whole.q_query_stride;
    plan.mask += token % whole.queries * whole.mask_query_stride;
    const std::vector<float> mask = read_mask(memory, plan, sequence);
    const std::vector<float> keys = decode_halves(gather_cache(memory, plan, plan.k, sequence));
    const std::vector<float> values = decode_halves(gather_cache(memory, plan, plan.v, sequence));
    const Row sinks = plan.sinks ? memory.row(plan.sinks, 0, plan.heads) : Row(plan.heads, -INFINITY);
    std::vector<Row> heads;
    for (int head = 0; head < plan.heads; ++head) {
        const float * query = plan.q + sequence * plan.q_sequence_stride + head * plan.q_head_stride;
        const int start = head / (plan.heads / plan.kv_heads) * plan.head_size;
        heads.push_back(
            attend_head(plan, memory.row(query, 0, plan.head_size), &keys[start], &values[start], mask, sinks[head]));
    }
    return [=](Inspection & inspection) {
        for (int head = 0; head < plan.heads; ++head) {
            const Row got = inspection.memory.row(plan.out, size_t(token) * plan.heads + head, plan.head_size);
            inspection.report("attention").compare_to_largest(got, heads[head], inspection.attention_limit);
        }
    };
}

} // namespace flashrt::reference
