#include "model.h"

#include <algorithm>
#include <cmath>
#include <fstream>

namespace pi05 {

Tensor apply(ggml_context * context, const Linear & linear, Tensor x) {
    x = ggml_mul_mat(context, linear.weight, x);
    if (linear.scale) {
        ggml_prec_set_src(x, GGML_PREC_Q8, 1); // nothing calibrated the weights for Blackwell's 4-bit activations
        x = ggml_mul(context, x, linear.scale);
    }
    return linear.bias ? ggml_add(context, x, linear.bias) : x;
}

namespace {

constexpr int kFormatVersion = 1;
constexpr int kMostLayers = 512, kMostSteps = 100, kMostSize = 1 << 20;
constexpr size_t kReadBytes = 16 << 20;

// The file's keys and tensors, each checked for its type and shape.
class File {
public:
    File(const char * path, Store & weights) : path_(path) {
        ggml_context * context = nullptr;
        header_.reset(gguf_init_from_file(path, {true, &context}));
        require(header_ != nullptr, "it is not a GGUF file");
        weights.context.reset(context_ = context);
        require(number("version") == kFormatVersion, "its format is of another version");
    }

    int number(const std::string & key, uint32_t most = kMostSize) const {
        const uint32_t value = gguf_get_val_u32(header_.get(), find(key, GGUF_TYPE_UINT32));
        require(value >= 1 && value <= most, "pi05." + key + " is not from 1 to " + std::to_string(most));
        return int(value);
    }

    double real(const std::string & key) const { return gguf_get_val_f64(header_.get(), find(key, GGUF_TYPE_FLOAT64)); }

    Tensor matrix(const std::string & name, int64_t columns, int64_t rows) const {
        Tensor tensor = ggml_get_tensor(context_, name.c_str());
        require(tensor && ggml_is_matrix(tensor) && tensor->ne[0] == columns && tensor->ne[1] == rows,
                name + " is missing or has another shape");
        return tensor;
    }

    Tensor floats(const std::string & name, int64_t columns, int64_t rows = 1) const {
        Tensor tensor = matrix(name, columns, rows);
        require(tensor->type == GGML_TYPE_F32, name + " is not F32");
        return tensor;
    }

    Linear linear(const std::string & name, int64_t in, int64_t out, bool biased) const {
        Tensor weight = matrix(name + ".weight", in, out);
        return {weight, weight->type == GGML_TYPE_NVFP4 ? floats(name + ".scale", 1) : nullptr,
                biased ? floats(name + ".bias", out) : nullptr};
    }

    void read_weights() const {
        std::ifstream stream(path_, std::ios::binary);
        std::vector<char> staging(kReadBytes);
        for (int64_t index = 0; index < gguf_get_n_tensors(header_.get()); ++index) {
            Tensor tensor = ggml_get_tensor(context_, gguf_get_tensor_name(header_.get(), index));
            stream.seekg(gguf_get_data_offset(header_.get()) + gguf_get_tensor_offset(header_.get(), index));
            for (size_t done = 0; done < ggml_nbytes(tensor); done += kReadBytes) {
                const size_t size = std::min(kReadBytes, ggml_nbytes(tensor) - done);
                require(stream.read(staging.data(), size).good(), "it is cut off");
                ggml_backend_tensor_set(tensor, staging.data(), done, size);
            }
        }
    }

private:
    int64_t find(const std::string & key, gguf_type type) const {
        const int64_t index = gguf_find_key(header_.get(), ("pi05." + key).c_str());
        require(index >= 0 && gguf_get_kv_type(header_.get(), index) == type, "it lacks the key pi05." + key);
        return index;
    }

    const char * path_;
    gguf_context_ptr header_;
    ggml_context * context_;
};

// For each step, the sines and then the cosines of its time over geometric periods.
std::vector<float> time_embeddings(int width, int steps, double least_period, double most_period) {
    const int half = width / 2;
    std::vector<float> values(size_t(width) * steps);
    for (int step = 0; step < steps; ++step) {
        const float time = float(1 - double(step) / steps); // the fastest period shows this rounding
        for (int index = 0; index < half; ++index) {
            const double period = least_period * std::pow(most_period / least_period, double(index) / (half - 1));
            values[size_t(step) * width + index] = float(std::sin(2 * M_PI * time / period));
            values[size_t(step) * width + half + index] = float(std::cos(2 * M_PI * time / period));
        }
    }
    return values;
}

// A tensor of its own, not a view, so that it puts no node between a norm and its product.
Tensor keep_in(Store & store, Program & program, Tensor value) {
    Tensor constant = ggml_dup_tensor(store.context.get(), value);
    program.expand(ggml_cpy(program.context(), value, constant));
    return constant;
}

// Finds the weights, and builds the graph that fills the model's constants.
class Loader {
public:
    Loader(const File & file, Model & model, Program & program, Tensor times)
        : file_(file), model_(model), program_(program), context_(program.context()), conditioning_(times) {
        for (const char * name : {"time_mlp_in", "time_mlp_out"}) {
            const Linear linear = file.linear(name, times->ne[0], times->ne[0], true);
            conditioning_ = ggml_silu(context_, apply(context_, linear, conditioning_));
        }
    }

    Tower vision() const {
        Tower tower = sized("vision");
        const int width = tower.width, ffn = file_.number("vision.ffn");
        tower.head_size = width / tower.heads;
        require(width % tower.heads == 0, "the vision heads do not divide the width");
        for (size_t index = 0; index < tower.layers.size(); ++index) {
            const std::string name = "vision.encoder.layers." + std::to_string(index);
            const auto square = [&](const char * part) { return file_.linear(name + part, width, width, true); };
            tower.layers[index] = {layer_norm(name + ".layer_norm1", width),
                                   layer_norm(name + ".layer_norm2", width),
                                   square(".self_attn.q_proj"),
                                   square(".self_attn.k_proj"),
                                   square(".self_attn.v_proj"),
                                   square(".self_attn.out_proj"),
                                   {},
                                   file_.linear(name + ".mlp.fc1", width, ffn, true),
                                   file_.linear(name + ".mlp.fc2", ffn, width, true)};
        }
        tower.final_norm = layer_norm("vision.post_layernorm", width);
        return tower;
    }

    Tower gemma(const std::string & stage, bool adaptive) {
        Tower tower = sized(stage);
        const int width = tower.width, ffn = file_.number(stage + ".ffn");
        const int64_t head = tower.head_size = file_.number("head_size");
        const auto norm = [&](const std::string & name) { return adaptive ? ada_rms(name, width) : rms(name, width); };
        for (size_t index = 0; index < tower.layers.size(); ++index) {
            const std::string name = stage + ".layers." + std::to_string(index);
            tower.layers[index] = {norm(name + ".input_layernorm"),
                                   norm(name + ".post_attention_layernorm"),
                                   file_.linear(name + ".self_attn.q_proj", width, tower.heads * head, false),
                                   file_.linear(name + ".self_attn.k_proj", width, head, false),
                                   file_.linear(name + ".self_attn.v_proj", width, head, false),
                                   file_.linear(name + ".self_attn.o_proj", tower.heads * head, width, false),
                                   file_.linear(name + ".mlp.gate_proj", width, ffn, false),
                                   file_.linear(name + ".mlp.up_proj", width, ffn, false),
                                   file_.linear(name + ".mlp.down_proj", ffn, width, false)};
        }
        if (adaptive) {
            tower.final_norm = norm(stage + ".norm");
        }
        return tower;
    }

private:
    Tower sized(const std::string & stage) const {
        return {file_.number(stage + ".width"),
                file_.number(stage + ".heads"),
                0,
                std::vector<Layer>(file_.number(stage + ".layers", kMostLayers)),
                {}};
    }

    Norm layer_norm(const std::string & name, int width) const {
        return {{file_.floats(name + ".weight", width), file_.floats(name + ".bias", width), nullptr}};
    }

    Norm rms(const std::string & name, int width) {
        return {{keep(plus_one(file_.floats(name + ".weight", width))), nullptr, nullptr}};
    }

    Norm ada_rms(const std::string & name, int width) {
        Tensor all = apply(context_, file_.linear(name + ".dense", width, 3 * width, true), conditioning_);
        Norm norm;
        for (int step = 0; step < model_.steps; ++step) {
            const auto third = [&](size_t which) {
                return ggml_view_1d(context_, all, width, step * all->nb[1] + which * width * sizeof(float));
            };
            norm.push_back({keep(plus_one(third(0))), keep(third(1)), keep(third(2))});
        }
        return norm;
    }

    Tensor plus_one(Tensor x) const { return ggml_scale_bias(context_, x, 1, 1); }

    Tensor keep(Tensor value) { return keep_in(model_.constants, program_, value); }

    const File & file_;
    Model & model_;
    Program & program_;
    ggml_context * context_;
    Tensor conditioning_; // a row for each step
};

} // namespace

Model::Model(const char * path, const Backends & backends) {
    const File file(path, weights);
    side = file.number("side", 4096);
    patch = file.number("patch", side);
    vocabulary = file.number("vocabulary");
    chunk = file.number("chunk");
    steps = file.number("steps", kMostSteps);
    action_width = file.number("action_width");
    const int layers = file.number("prefix.layers", kMostLayers);
    require(layers == file.number("expert.layers"), "the expert and the prefix differ in depth");

    const size_t most_constants = size_t(2 * layers + 1) * (3 * steps + 1) + 1;
    constants = Store(most_constants);
    Program program(backends, 8 * most_constants);
    Tensor times = ggml_new_tensor_2d(constants.context.get(), GGML_TYPE_F32, file.number("expert.width"), steps);
    Loader loader(file, *this, program, times);
    vision = loader.vision();
    prefix = loader.gemma("prefix", false);
    expert = loader.gemma("expert", true);
    patches = file.linear("vision.embeddings.patch_embedding", 3 * patch * patch, vision.width, true);
    patch_positions = file.floats("vision.embeddings.position_embedding.weight", vision.width, tokens_per_view());
    projector = file.linear("projector.linear", vision.width, prefix.width, true);
    embeddings = file.matrix("prefix.embed_tokens.weight", prefix.width, vocabulary);
    action_in = file.linear("action_in_proj", action_width, expert.width, true);
    action_out = file.linear("action_out_proj", expert.width, action_width, true);

    weights.allocate(backends, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    file.read_weights();
    constants.allocate(backends, GGML_BACKEND_BUFFER_USAGE_ANY);
    upload(times, time_embeddings(expert.width, steps, file.real("min_period"), file.real("max_period")));
    program.allocate();
    program.run();
    ggml_backend_buffer_set_usage(constants.buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

void Model::fold(const Backends & backends) {
    if (!folded_experts.empty()) {
        return;
    }
    const size_t most_biases = 5 * steps * expert.layers.size();
    folded_biases = Store(most_biases);
    Program program(backends, 8 * most_biases);
    const auto move_shift = [&](Affine & norm, std::initializer_list<Linear *> products) {
        for (Linear * product : products) {
            product->bias = keep_in(folded_biases, program, apply(program.context(), *product, norm.shift));
        }
        norm.shift = nullptr;
    };
    std::vector<Tower> towers(steps, expert);
    for (int step = 0; step < steps; ++step) {
        for (Layer & layer : towers[step].layers) {
            move_shift(layer.attention_norm[step], {&layer.q, &layer.k, &layer.v});
            move_shift(layer.ffn_norm[step], {&layer.gate, &layer.up});
        }
    }
    folded_biases.allocate(backends, GGML_BACKEND_BUFFER_USAGE_ANY);
    program.allocate();
    program.run();
    ggml_backend_buffer_set_usage(folded_biases.buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    folded_experts = std::move(towers);
}

} // namespace pi05
