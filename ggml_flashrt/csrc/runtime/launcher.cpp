#include "runtime/launcher.h"

namespace flashrt {

static ggml_tensor matrix_at(const void * data, ggml_type type, int width, int rows, size_t row_bytes) {
    ggml_tensor tensor{type, nullptr, {width, rows, 1, 1}, {ggml_type_size(type), row_bytes}};
    tensor.nb[2] = tensor.nb[3] = rows * row_bytes;
    tensor.data = const_cast<void *>(data);
    return tensor;
}

static void multiply(const flashrt_host & host, const batched::LibraryArgs & args) {
    const Weights & matrix = args.matrix;
    const size_t staged_bytes = batched::staged_width(matrix.width) * sizeof(batched::Bf16);
    ggml_tensor weights = matrix_at(matrix.data, matrix.format, matrix.width, matrix.rows, matrix.row_bytes),
                in = matrix_at(args.in, GGML_TYPE_BF16, matrix.width, args.tokens, staged_bytes),
                node = matrix_at(args.sums, GGML_TYPE_F32, matrix.rows, args.tokens, matrix.rows * sizeof(float));
    node.op = GGML_OP_MUL_MAT;
    node.flags = GGML_TENSOR_FLAG_COMPUTE;
    node.src[0] = &weights;
    node.src[1] = &in;
    host.multiply(host.backend, &node);
}

bool Launcher::run(const Queue & queue, const std::function<Lowering(Carver)> & lower_in, Trace * trace) {
    const size_t bytes = lower_in(Carver()).scratch.used();
    const char * base = bytes ? scratch_.reserve(bytes, queue.stream) : nullptr;
    if (bytes && !base) {
        return false;
    }
    const Lowering lowered = lower_in(Carver(reinterpret_cast<uintptr_t>(base)));
    for (const Step & step : lowered.steps) {
        const auto start = [&](const auto & args) {
            if constexpr (std::is_same_v<decltype(args), const batched::LibraryArgs &>) {
                multiply(host_, args);
            } else {
                launch(queue, step.grid, args);
            }
        };
        std::visit(start, step.args);
    }
    if (trace) {
        *trace = lowered.trace;
    }
    return true;
}

bool Launcher::run(const Queue & queue, const Plan & plan, Level level, Trace * trace) {
    return run(queue, [&](Carver scratch) { return lower(plan, level, queue.device, scratch, trace); }, trace);
}

bool Launcher::run(const Queue & queue, const std::vector<Match> & chain) {
    const auto lower_all = [&](Carver scratch) {
        Lowering to{queue.device, chain.front().level, scratch};
        for (const Match & match : chain) {
            lower_next(to, match.plan, match.level);
        }
        return to;
    };
    return run(queue, lower_all, nullptr);
}

} // namespace flashrt
