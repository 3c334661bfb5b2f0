// Records a real, allocated llama.cpp graph through the evaluation callback, and runs the matchers on it.
#include <map>

#include "ggml-cpp.h"
#include "ggml-impl.h"
#include "lower/lower.h"
#include "lower/tuning.h"
#include "match/stock_rules.h"
#include "probe/plan_json.h"
#include "probe/probe.h"
#include "runtime/fp8_file.h"
#include "runtime/table.h"

using namespace flashrt;

// The nodes stay valid until their context decodes again or is freed.
struct frt_graph {
    std::vector<ggml_tensor *> nodes;
    std::string report;
};

PROBE_API frt_graph * frt_graph_new() {
    return new frt_graph;
}

PROBE_API void frt_graph_free(frt_graph * graph) {
    delete graph;
}

// A ggml_backend_sched_eval_callback. It asks for no node's values, so the graph runs uncut.
PROBE_API bool frt_graph_record(ggml_tensor * node, bool ask, void * graph) {
    if (ask) {
        static_cast<frt_graph *>(graph)->nodes.push_back(node);
    }
    return !ask;
}

// A ggml_abort_callback. Recording needs no values, so the CPU backend stops after the first node.
PROBE_API bool frt_graph_abort(void *) {
    return true;
}

// Moves a node's memory to `offset` bytes past another's, as an allocator might.
PROBE_API void frt_graph_alias(frt_graph * graph, int node, int onto, int offset) {
    ggml_tensor * moved = graph->nodes.at(node);
    moved->data = data_of<char>(graph->nodes.at(onto)) + offset;
    for (ggml_tensor * view : graph->nodes) {
        if (view->view_src == moved) {
            view->data = data_of<char>(moved) + view->view_offs;
        }
    }
}

// Gives every computed node memory of its own, which must not be read. The CPU backend reuses memory sooner than the
// CUDA backend, which keeps the inputs of its fusions alive.
PROBE_API void frt_graph_spread(frt_graph * graph) {
    uintptr_t next = 1 << 20;
    for (ggml_tensor * node : graph->nodes) {
        if (node->view_src) {
            node->data = data_of<char>(node->view_src) + node->view_offs;
        } else {
            node->data = reinterpret_cast<void *>(next);
            next += round_up(ggml_nbytes(node) + 1, 4096);
        }
    }
}

// Gives a node a reader outside the graph, or takes it away.
PROBE_API void frt_graph_expose(frt_graph * graph, int node, bool exposed) {
    int32_t & flags = graph->nodes.at(node)->flags;
    flags = exposed ? flags | GGML_TENSOR_FLAG_OUTPUT : flags & ~GGML_TENSOR_FLAG_OUTPUT;
}

// Computes the nodes from `first` up to, and not including, `end`.
PROBE_API ggml_status frt_graph_compute(frt_graph * graph, ggml_backend_t backend, int first, int end) {
    const ggml_context_ptr memory(ggml_init({ggml_graph_overhead_custom(end - first + 1, false), nullptr, true}));
    ggml_cgraph * part = ggml_new_graph_custom(memory.get(), end - first + 1, false);
    for (int index = first; index < end; ++index) {
        ggml_graph_add_node(part, graph->nodes.at(index));
    }
    return ggml_backend_graph_compute(backend, part);
}

static bool computes(Tensor node) {
    return !is_idle(node) && (node->flags & GGML_TENSOR_FLAG_COMPUTE);
}

static uintptr_t address(const void * data) {
    return reinterpret_cast<uintptr_t>(data);
}

// What a product reads of the model's weights for one token. Rotations and caches are not weights.
static size_t weight_bytes(Tensor node) {
    if (!is_product(node) || !is_constant(viewed(node->src[0])) || is_rotation(node)) {
        return 0;
    }
    Tensor weights = node->src[0], ids = node->src[2];
    return ids ? weights->nb[2] * ids->ne[0] : ggml_nbytes(weights);
}

// `earlier` has the index of each node before this one.
static json describe(Tensor node, const std::map<Tensor, int> & earlier) {
    std::vector<int> sources;
    for (Tensor source : node->src) {
        if (earlier.count(source)) {
            sources.push_back(earlier.at(source));
        }
    }
    return {{"name", node->name},
            {"op", ggml_op_desc(node)},
            {"computes", computes(node)},
            {"nvfp4", node->src[0] && node->src[0]->type == GGML_TYPE_NVFP4},
            {"sources", sources},
            {"address", address(node->data)},
            {"size", ggml_nbytes(node)},
            {"weight_bytes", weight_bytes(node)},
            {"weight_type", weight_bytes(node) ? ggml_type_name(node->src[0]->type) : ""}};
}

// As if every weight passed its check and had a copy. The overlay would refuse a file that cannot be read.
static std::map<std::string, Fp8Product> pretended_fp8_products(const Switches & switches) try {
    std::map<std::string, Fp8Product> products;
    for (const auto & [name, scales] : fp8::read_scales(switches.fp8_file)) {
        products[name].input.inverse = 1 / scales.input;
    }
    return products;
} catch (const std::exception &) {
    return {};
}

// Matches as the hook would on a made-up GPU. Returns JSON, valid until the next call.
PROBE_API const char * frt_graph_match(frt_graph * graph, int compute_capability, int sm_count, size_t shared_bytes,
                                       int gpu) {
    const size_t size = 2 * graph->nodes.size() + GGML_DEFAULT_GRAPH_SIZE;
    const ggml_context_ptr memory(ggml_init({ggml_graph_overhead_custom(size, false), nullptr, true}));
    ggml_cgraph * cgraph = ggml_new_graph_custom(memory.get(), size, false);
    for (ggml_tensor * node : graph->nodes) {
        ggml_build_forward_order(cgraph, node); // leaves the branches that the host did not select unmarked
    }

    json nodes = json::array(), matches = nodes, declines = nodes;
    std::map<Tensor, int> earlier;
    const Switches switches;
    const Device device = describe_device(compute_capability, sm_count, shared_bytes, true);
    const Matcher matcher{switches, gpu};
    const std::map<std::string, Fp8Product> fp8_products = pretended_fp8_products(switches);
    for (int index = 0, covered = -1; index < cgraph->n_nodes; ++index) {
        Tensor node = cgraph->nodes[index];
        nodes.push_back(describe(node, earlier));
        earlier[node] = index;
        if (index <= covered || !computes(node)) {
            continue;
        }
        Site site{cgraph, index, tuned(standing_in(device, switches.stand_in).value_or(device), switches)};
        site.stock_splitting = [](Tensor, const AttentionPlan & args) {
            const auto lone = args.head_size > 128 ? Splitting::mma_f16 : Splitting::vector;
            return Splitting{args.queries == 1 ? lone : Splitting::mma_rows, 1, 8};
        };
        site.fp8_of = [&](Tensor weight) {
            return fp8_products.count(weight->name) ? &fp8_products.at(weight->name) : nullptr;
        };
        const auto match = matcher.find(site, [&](const Window & window, const char * reason) {
            declines.push_back({{"window", window.name}, {"node", index}, {"reason", reason}});
        });
        covered = match ? match->last : end_of_stock_glu(site);
        if (match && !match->left_to_stock) {
            for (size_t row = match->window; row <= match->window + match->staged; ++row) {
                matches.push_back({{"window", window_table()[row].name},
                                   {"first", index},
                                   {"last", covered},
                                   {"joins_attention", matcher.find_sequel(site, *match).has_value()},
                                   {"plan", std::visit([](const auto & plan) { return json(plan); }, match->plan)}});
            }
        }
    }
    graph->report = json{{"nodes", nodes}, {"matches", matches}, {"declines", declines}}.dump();
    return graph->report.c_str();
}
