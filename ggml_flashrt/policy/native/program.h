// ggml's plumbing: backends, tensors that keep their memory, and a graph that is allocated once and run often.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "ggml-cpp.h"

namespace pi05 {

using Tensor = ggml_tensor *;

inline void require(bool holds, const std::string & problem) {
    if (!holds) {
        throw std::runtime_error(problem);
    }
}

// The best device, if it is not the CPU, and then the CPU, which runs whatever the first cannot.
using Backends = std::vector<ggml_backend_ptr>;
Backends open_backends(bool cpu, int threads);

// Host memory, pinned if the device uploads more quickly from that.
ggml_backend_buffer_ptr upload_buffer(const Backends & backends, size_t bytes);

struct Store {
    ggml_context_ptr context;
    ggml_backend_buffer_ptr buffer;

    Store() = default;
    explicit Store(size_t most_tensors);
    void allocate(const Backends & backends, ggml_backend_buffer_usage usage);
};

class Program {
public:
    Program(const Backends & backends, size_t most_nodes);

    ggml_context * context() const { return context_.get(); }
    ggml_cgraph * graph() const { return graph_; }
    void expand(Tensor tensor) { ggml_build_forward_expand(graph_, tensor); }
    void watch(ggml_backend_sched_eval_callback callback, void * state);
    void allocate();
    void run();

private:
    ggml_context_ptr context_;
    ggml_cgraph * graph_;
    ggml_backend_sched_ptr scheduler_;
};

template <typename T>
void upload(Tensor tensor, const std::vector<T> & values) {
    ggml_backend_tensor_set(tensor, values.data(), 0, values.size() * sizeof(T));
}

} // namespace pi05
