#include <atomic>
#include <set>

#include "core/check.h"
#include "ggml-impl.h"
#include "lower/tuning.h"
#include "match/stock_rules.h"
#include "runtime/audit.h"
#include "runtime/flashrt.h"
#include "runtime/fp8_copies.h"
#include "runtime/fp8_products.h"
#include "runtime/stand_in.h"
#include "runtime/stock_splitting.h"
#include "runtime/table.h"

using namespace flashrt;

// Of all contexts. Never destroyed, since a server's threads may ask while it exits.
static std::atomic<long long> * const all_fired = new std::atomic<long long>[window_table().size()]();

// The nodes of a window that is left to stock. The host goes on to offer each of them.
struct StocksNodes {
    Tensor start = nullptr;
    int first = 0, last = 0;

    bool has(const ggml_cgraph * graph, int index) const {
        return first < index && index <= last && graph->nodes[first] == start;
    }
};

struct flashrt_context {
    flashrt_host host;
    Device device;
    Switches switches;
    Matcher matcher{switches, device.ordinal};
    Scratch scratch{host.release};
    Launcher launcher{host, scratch};
    Audit audit{host, launcher};
    StockSplitting stock_splitting{host};
    fp8::Products fp8_products{switches};
    std::vector<long> fired = std::vector<long>(window_table().size());
    std::set<std::string> said;
    StocksNodes stocks;

    void count(size_t row) {
        ++fired[row];
        ++all_fired[row];
    }

    void count(const Match & match) {
        count(match.window);
        if (match.staged) {
            count(match.window + 1);
        }
    }

    void note_weights(const ggml_cgraph * graph, int first, int last) {
        for (int index = first; index <= last; ++index) {
            Tensor weights = graph->nodes[index]->src[0];
            if (weights && is_constant(weights)) {
                scratch.note_weights(weights->buffer, ggml_backend_buffer_get_size(weights->buffer));
            }
        }
    }

    void say_once(const std::string & line) {
        if (said.insert(line).second) {
            std::fprintf(stderr, "%s\n", line.c_str());
        }
    }
};

flashrt_context * flashrt_create(int cuda_device, flashrt_host host) {
    if (const auto other = twin<flashrt_create>()) {
        return other(cuda_device, host);
    }
    const auto ask = [&](cudaDeviceAttr attribute) {
        int value;
        check(cudaDeviceGetAttribute(&value, attribute, cuda_device), "describing the GPU");
        return value;
    };
    Device device = describe_device(
        10 * ask(cudaDevAttrComputeCapabilityMajor) + ask(cudaDevAttrComputeCapabilityMinor),
        ask(cudaDevAttrMultiProcessorCount), ask(cudaDevAttrMaxSharedMemoryPerBlockOptin), FLASHRT_SM90A);
    if (Switches().disable || device.compute_capability < 80) {
        return nullptr;
    }
    device = tuned(device_to_act_as(device), Switches());
    device.ordinal = cuda_device;
    return new flashrt_context{host, device};
}

void flashrt_destroy(flashrt_context * context) {
    if (const auto other = twin<flashrt_destroy>()) {
        return other(context);
    }
    if (context && context->switches.stats) {
        const std::vector<Window> & table = window_table();
        for (size_t row = 0; row < table.size(); ++row) {
            std::string extra;
            if (table[row].match == match_moeffn && table[row].most_tokens == 1) {
                extra = context->fired[row + 1] ? " act_q8=1" : " act_q8=0";
            }
            std::fprintf(stderr, "frt-stats %s fired=%ld%s\n", table[row].name.c_str(), context->fired[row],
                         extra.c_str());
        }
        std::fprintf(stderr, "frt-scratch bytes=%zu\n", context->scratch.held_bytes());
    }
    delete context;
}

void flashrt_buffer_freed(const ggml_backend_buffer * buffer) {
    if (const auto other = twin<flashrt_buffer_freed>()) {
        return other(buffer);
    }
    fp8::drop_copies(buffer);
}

int flashrt_run(flashrt_context * context, const ggml_cgraph * graph, int first) {
    if (const auto other = twin<flashrt_run>()) {
        return other(context, graph, first);
    }
    if (!context || context->stocks.has(graph, first)) {
        return 0;
    }
    context->stocks = {};
    const flashrt_host & host = context->host;
    const bool pdl = context->switches.pdl && context->device.compute_capability >= 90;
    Queue queue{context->device, host.stream(host.backend), pdl};
    Site site{graph, first, context->device};
    site.fp8_of = [&](Tensor weight) { return context->fp8_products.find(queue, weight); };
    site.forks = [&](Tensor node) { return host.forks(host.backend, node); };
    site.stock_splitting = [&](Tensor node, const AttentionPlan & args) {
        return context->stock_splitting.of(node, args);
    };
    const auto match = context->matcher.find(site, [&](const Window & window, const char * reason) {
        if (context->switches.debug) {
            context->say_once(std::string("frt-decline ") + window.name + " at " + graph->nodes[first]->name + ": " +
                              reason);
        }
    });
    if (!match) {
        if (Tensor node = graph->nodes[first]; context->switches.invariant && stock_depends_on_width(node)) {
            context->say_once(std::string("flashrt: GGML_FLASHRT_INVARIANT cannot hold, since stock runs a ") +
                              ggml_op_name(node->op) + "; GGML_FLASHRT_DEBUG=1 says why");
        }
        return 0;
    }
    if (match->left_to_stock) {
        context->stocks = {graph->nodes[first], first, match->last};
        return 0;
    }
    queue.pdl &= match->overlaps;
    context->note_weights(graph, first, match->last);
    if (match->may_stage && !context->audit.checks_any()) {
        const std::vector<Match> chain = context->matcher.find_chain(site, *match);
        context->note_weights(graph, first, chain.back().last);
        if (chain.size() > 1 && context->launcher.run(queue, chain)) {
            for (const Match & link : chain) {
                context->count(link);
            }
            return chain.back().last - first + 1;
        }
    }
    const auto sequel = context->audit.checks_attention() ? std::nullopt : context->matcher.find_sequel(site, *match);
    if (!(sequel ? context->launcher.run(queue, sequel->plan, sequel->level)
                 : context->audit.run(queue, *match, graph->nodes[first]))) {
        context->say_once("flashrt: no GPU memory for scratch, so stock kernels run in place of some windows");
        return 0;
    }
    context->count(*match);
    if (sequel) {
        context->count(sequel->window);
    }
    return (sequel ? *sequel : *match).last - first + 1;
}

const char * flashrt_fired(int row, long long * count) {
    if (const auto other = twin<flashrt_fired>()) {
        return other(row, count);
    }
    if (size_t(row) >= window_table().size()) {
        return nullptr;
    }
    *count = all_fired[row];
    return window_table()[row].name.c_str();
}
