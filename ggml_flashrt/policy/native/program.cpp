#include "program.h"

namespace pi05 {

Backends open_backends(bool cpu, int threads) {
    Backends backends;
    if (!cpu && (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) ||
                 ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU))) {
        require(backends.emplace_back(ggml_backend_init_best()) != nullptr, "the GPU does not start");
    }
    ggml_backend_t host = backends.emplace_back(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)).get();
    require(host, "ggml has no CPU backend");
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(host));
    void * set_threads = ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads");
    reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(host, threads);
    return backends;
}

ggml_backend_buffer_ptr upload_buffer(const Backends & backends, size_t bytes) {
    ggml_backend_buffer_type_t pinned =
        ggml_backend_dev_host_buffer_type(ggml_backend_get_device(backends.front().get()));
    ggml_backend_buffer_ptr buffer(
        ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), bytes));
    require(buffer != nullptr, "the host is out of memory");
    return buffer;
}

Store::Store(size_t most_tensors) : context(ggml_init({most_tensors * ggml_tensor_overhead(), nullptr, true})) {}

void Store::allocate(const Backends & backends, ggml_backend_buffer_usage usage) {
    buffer.reset(ggml_backend_alloc_ctx_tensors(context.get(), backends.front().get()));
    require(buffer != nullptr, "the device is out of memory");
    ggml_backend_buffer_set_usage(buffer.get(), usage);
}

Program::Program(const Backends & backends, size_t most_nodes)
    : context_(ggml_init(
          {most_nodes * ggml_tensor_overhead() + ggml_graph_overhead_custom(most_nodes, false), nullptr, true})),
      graph_(ggml_new_graph_custom(context_.get(), most_nodes, false)) {
    std::vector<ggml_backend_t> handles;
    for (const ggml_backend_ptr & backend : backends) {
        handles.push_back(backend.get());
    }
    scheduler_.reset(ggml_backend_sched_new(handles.data(), nullptr, int(handles.size()), most_nodes, false, true));
}

void Program::watch(ggml_backend_sched_eval_callback callback, void * state) {
    ggml_backend_sched_set_eval_callback(scheduler_.get(), callback, state);
}

void Program::allocate() {
    require(ggml_backend_sched_alloc_graph(scheduler_.get(), graph_), "the device has no memory for the graph");
}

void Program::run() {
    const ggml_status status = ggml_backend_sched_graph_compute(scheduler_.get(), graph_);
    require(status == GGML_STATUS_SUCCESS, ggml_status_to_string(status));
}

} // namespace pi05
