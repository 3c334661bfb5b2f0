#include "policy.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "graph.h"

namespace pi05 {
namespace {

constexpr int kInterfaceVersion = 2;
constexpr int kTextStep = 32;  // prompts are padded to a multiple, and the padding is masked
constexpr int kCellStep = 256; // CUDA's attention shares a KV head between its queries only for multiples
constexpr int kMostViews = 8, kMostTokens = 1024, kMostChunk = 1024;

template <typename T>
std::vector<T> counting(T first, size_t count) {
    std::vector<T> values(count);
    std::iota(values.begin(), values.end(), first);
    return values;
}

// A row for each patch, ordered as the convolution's weights are: channel, line, column.
void cut_patches(const Model & model, const float * pixels, int views, float * out) {
    const size_t side = model.side, patch = model.patch, across = side / patch;
    for (size_t index = 0; index < views * across * across; ++index) {
        const size_t view = index / (across * across), top = index / across % across * patch;
        const float * corner = pixels + (view * 3 * side + top) * side + index % across * patch;
        for (size_t line = 0; line < 3 * patch; ++line) {
            out = std::copy_n(corner + (line / patch * side + line % patch) * side, patch, out);
        }
    }
}

using Maxima = std::vector<std::pair<Tensor, float>>; // each weight, and the amax of its input

// The graph for a number of views and a padded prompt length, with its inputs and caches.
class Plan {
public:
    Plan(const Model & model, const Backends & backends, const frt_policy_form & form, int views, int text)
        : model_(model), views_(views), text_(text), images_(views * model.tokens_per_view()),
          cells_(GGML_PAD(images_ + text + model.chunk, kCellStep)),
          cell_type_(model.full_precision() ? GGML_TYPE_F32 : GGML_TYPE_F16), input_store_(9),
          cache_store_(2 * model.prefix.layers.size()), program_(backends, most_nodes(model)) {
        inputs_ = {input(GGML_TYPE_F32, 3 * model.patch * model.patch, images_), input(GGML_TYPE_I32, text),
                   input(GGML_TYPE_F32, model.action_width, model.chunk), pass(images_ + text), pass(model.chunk)};
        const auto cells = [&] {
            return ggml_new_tensor_2d(cache_store_.context.get(), cell_type_, model.prefix.head_size, cells_);
        };
        std::vector<Cache> caches(model.prefix.layers.size());
        std::generate(caches.begin(), caches.end(), [&] { return Cache{cells(), cells()}; });
        input_store_.allocate(backends, GGML_BACKEND_BUFFER_USAGE_ANY);
        cache_store_.allocate(backends, GGML_BACKEND_BUFFER_USAGE_ANY);
        patches_ = upload_buffer(backends, ggml_nbytes(inputs_.patches));
        outputs_ = build_graph(program_, model, form, inputs_, caches);
        program_.watch(form.callback, form.state);
        program_.allocate();
        upload(inputs_.prefix.positions, counting<int32_t>(0, images_ + text));
        upload(inputs_.prefix.cells, counting<int64_t>(0, images_ + text));
        upload(inputs_.chunk.cells, counting<int64_t>(images_ + text, model.chunk));
    }

    ggml_cgraph * graph() const { return program_.graph(); }

    void infer(const float * pixels, std::vector<int32_t> tokens, const float * noise, float * actions) {
        const int used = images_ + int(tokens.size());
        tokens.resize(text_);
        upload(inputs_.tokens, tokens);
        float * const patches = static_cast<float *>(ggml_backend_buffer_get_base(patches_.get()));
        cut_patches(model_, pixels, views_, patches);
        ggml_backend_tensor_set(inputs_.patches, patches, 0, ggml_nbytes(inputs_.patches));
        ggml_backend_tensor_set(inputs_.noise, noise, 0, ggml_nbytes(inputs_.noise));
        upload(inputs_.chunk.positions, counting<int32_t>(used, model_.chunk));

        std::vector<float> visible(cells_, -INFINITY);
        std::fill_n(visible.begin(), used, 0.0f);
        upload_mask(inputs_.prefix.visible, visible);
        std::fill_n(visible.begin() + images_ + text_, model_.chunk, 0.0f);
        upload_mask(inputs_.chunk.visible, visible);

        // A mask does not hide a NaN, so one that an earlier request left would spoil every later one.
        ggml_backend_buffer_clear(cache_store_.buffer.get(), 0);
        program_.run();
        ggml_backend_tensor_get(outputs_.actions, actions, 0, ggml_nbytes(outputs_.actions));
    }

    // Of the latest inference, in the graph's order.
    Maxima input_maxima() const {
        Maxima found;
        for (const Gauge & gauge : outputs_.gauges) {
            std::vector<float> rows(ggml_nelements(gauge.maxima));
            ggml_backend_tensor_get(gauge.maxima, rows.data(), 0, ggml_nbytes(gauge.maxima));
            for (Tensor weight : gauge.weights) {
                auto entry = std::find_if(found.begin(), found.end(), [&](auto & it) { return it.first == weight; });
                float & amax = (entry == found.end() ? found.emplace_back(weight, 0.0f) : *entry).second;
                amax = std::max(amax, *std::max_element(rows.begin(), rows.end()));
            }
        }
        return found;
    }

private:
    Tensor input(ggml_type type, int64_t columns, int64_t rows = 1) {
        Tensor tensor = ggml_new_tensor_2d(input_store_.context.get(), type, columns, rows);
        ggml_set_input(tensor);
        return tensor;
    }

    Pass pass(int tokens) {
        return {input(GGML_TYPE_I32, tokens), input(GGML_TYPE_I64, tokens), input(cell_type_, cells_)};
    }

    static void upload_mask(Tensor mask, const std::vector<float> & row) {
        if (mask->type == GGML_TYPE_F32) {
            return upload(mask, row);
        }
        std::vector<ggml_fp16_t> halves(row.size());
        ggml_fp32_to_fp16_row(row.data(), halves.data(), row.size());
        upload(mask, halves);
    }

    const Model & model_;
    const int views_, text_, images_, cells_;
    const ggml_type cell_type_;
    Store input_store_, cache_store_;
    Program program_;
    Inputs inputs_;
    Outputs outputs_;
    ggml_backend_buffer_ptr patches_;
};

void require_range(int value, int most, const char * what) {
    require(value >= 1 && value <= most, std::string(what) + " must be from 1 to " + std::to_string(most));
}

thread_local std::string last_error;

// No exception crosses the C interface.
template <typename Work>
auto guarded(Work work) -> decltype(work()) {
    try {
        return work();
    } catch (const std::exception & error) {
        last_error = error.what();
        return {};
    }
}

} // namespace
} // namespace pi05

using namespace pi05;

struct frt_policy {
    const frt_policy_options options;
    frt_policy_form form{};
    Backends backends;
    Model model;
    std::map<std::pair<int, int>, Plan> plans;
    Maxima maxima;

    frt_policy(const char * path, const frt_policy_options & options)
        : options(options), backends(open_backends(options.cpu, options.threads)), model(path, backends) {
        model.chunk = options.chunk ? options.chunk : model.chunk;
        require_range(model.chunk, kMostChunk, "the chunk");
    }

    Plan & plan(int views, int count) {
        require_range(views, kMostViews, "the number of views");
        require_range(count, kMostTokens, "the number of tokens");
        const int text = GGML_PAD(count, kTextStep);
        return plans.try_emplace({views, text}, model, backends, form, views, text).first->second;
    }
};

int32_t frt_policy_version() {
    return kInterfaceVersion;
}

const char * frt_policy_error() {
    return last_error.c_str();
}

frt_policy * frt_policy_open(const char * path, frt_policy_options options) {
    return guarded([&] {
        require_range(options.threads, GGML_MAX_N_THREADS, "the number of threads");
        return new frt_policy(path, options);
    });
}

void frt_policy_close(frt_policy * policy) {
    delete policy;
}

bool frt_policy_restart(frt_policy * policy, frt_policy_form form) {
    return guarded([&] {
        // What can fail comes first, and leaves the policy as it was.
        if (form.folded) {
            policy->model.fold(policy->backends);
        }
        Backends fresh = open_backends(policy->options.cpu, policy->options.threads);
        policy->plans.clear();
        policy->backends = std::move(fresh);
        policy->form = form;
        return true;
    });
}

const char * frt_policy_device(const frt_policy * policy) {
    ggml_backend_dev_t first = ggml_backend_get_device(policy->backends.front().get());
    return policy->backends.size() > 1 ? ggml_backend_dev_description(first) : "CPU";
}

bool frt_policy_infer(frt_policy * policy, const float * pixels, int32_t views, const int32_t * tokens, int32_t count,
                      const float * noise, float * actions) {
    return guarded([&] {
        Plan & plan = policy->plan(views, count);
        const auto known = [&](int32_t token) { return token >= 0 && token < policy->model.vocabulary; };
        require(std::all_of(tokens, tokens + count, known), "a token is not in the vocabulary");
        plan.infer(pixels, {tokens, tokens + count}, noise, actions);
        policy->maxima = plan.input_maxima();
        return true;
    });
}

const char * frt_policy_input_amax(const frt_policy * policy, int32_t index, float * amax) {
    if (size_t(index) >= policy->maxima.size()) {
        return nullptr;
    }
    *amax = policy->maxima[index].second;
    return policy->maxima[index].first->name;
}

ggml_cgraph * frt_policy_graph(frt_policy * policy, int32_t views, int32_t count) {
    return guarded([&] { return policy->plan(views, count).graph(); });
}

int32_t frt_policy_graphs(const frt_policy * policy) {
    return int32_t(policy->plans.size());
}
