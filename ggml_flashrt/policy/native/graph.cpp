#include "graph.h"

#include <cmath>
#include <utility>

namespace pi05 {
namespace {

constexpr float kEpsilon = 1e-6f, kRopeBase = 10000;

class Builder {
public:
    Builder(Program & program, const Model & model, const frt_policy_form & form, const std::vector<Cache> & caches)
        : program_(program), context_(program.context()), model_(model), form_(form), caches_(caches) {}

    std::vector<Gauge> gauges;

    Tensor vision(Tensor patches) {
        stage_ = "vision";
        const Tower & tower = model_.vision;
        Tensor x = finish("patches", ggml_add(context_, linear(model_.patches, patches), model_.patch_positions));
        const int64_t tokens = model_.tokens_per_view(), views = x->ne[1] / tokens;
        for (const Layer & layer : tower.layers) {
            Tensor normed = finish("norm", layer_norm(layer.attention_norm, x));
            const auto heads = [&](const Linear & projection) {
                Tensor rows = finish("qkv", linear(projection, normed));
                return ggml_reshape_4d(context_, rows, tower.head_size, tower.heads, tokens, views);
            };
            Tensor q = heads(layer.q), k = heads(layer.k), v = heads(layer.v);
            x = merge("out", x, linear(layer.out, attend(q, k, v, nullptr)), nullptr);
            normed = finish("norm", layer_norm(layer.ffn_norm, x));
            x = merge("ffn", x, linear(layer.down, gelu(linear(layer.up, normed), nullptr)), nullptr);
        }
        x = finish("norm", layer_norm(tower.final_norm, x));
        return finish("projector", linear(model_.projector, x));
    }

    // Fills the caches, which is all that the expert needs of it.
    void prefix(Tensor images, Tensor tokens, const Pass & pass) {
        stage_ = "prefix";
        const Tower & tower = model_.prefix;
        Tensor text = ggml_get_rows(context_, model_.embeddings, tokens);
        text = ggml_scale(context_, text, std::sqrt(float(tower.width)));
        Tensor x = finish("embedding", ggml_concat(context_, images, text, 1));
        Tensor prefix_mask = mask(pass);
        const size_t last = tower.layers.size() - 1;
        for (size_t index = 0; index < last; ++index) {
            x = gemma_layer(tower, index, 0, x, pass, prefix_mask);
        }
        store(tower, last, finish("norm", rms_norm(tower.layers[last].attention_norm[0], x)), pass);
    }

    Tensor flow(Tensor actions, const Pass & pass) {
        stage_ = "expert";
        Tensor chunk_mask = mask(pass);
        for (int step = 0; step < model_.steps; ++step) {
            const Tower & tower = form_.folded ? model_.folded_experts[step] : model_.expert;
            Tensor x = finish("embedding", linear(model_.action_in, actions));
            for (size_t index = 0; index < tower.layers.size(); ++index) {
                x = gemma_layer(tower, index, step, x, pass, chunk_mask);
            }
            Tensor velocity = linear(model_.action_out, finish("norm", rms_norm(tower.final_norm[step], x)));
            actions = merge("euler", actions, ggml_scale(context_, velocity, -1.0f / model_.steps), nullptr);
        }
        return actions;
    }

private:
    Tensor gemma_layer(const Tower & tower, size_t index, int step, Tensor x, const Pass & pass, Tensor mask) {
        const Layer & layer = tower.layers[index];
        const Affine & before_attention = layer.attention_norm[step];
        Tensor normed = finish("norm", rms_norm(before_attention, x));
        Tensor q = finish("qkv", rotate(gauged(layer.q, normed), tower.head_size, pass));
        store(tower, index, normed, pass);
        const auto one_head = [&](Tensor cells) {
            return ggml_reshape_3d(context_, cells, cells->ne[0], 1, cells->ne[1]);
        };
        Tensor k = one_head(caches_[index].keys), v = one_head(caches_[index].values);
        x = merge("out", x, gauged(layer.out, attend(q, k, v, mask)), before_attention.gate);

        const Affine & before_ffn = layer.ffn_norm[step];
        normed = finish("norm", rms_norm(before_ffn, x));
        Tensor gate = gauged(layer.gate, normed), up = gauged(layer.up, normed);
        return merge("ffn", x, gauged(layer.down, gelu(gate, up)), before_ffn.gate);
    }

    void store(const Tower & tower, size_t index, Tensor normed, const Pass & pass) {
        const Layer & layer = tower.layers[index];
        Tensor v = finish("qkv", gauged(layer.v, normed));
        Tensor k = rotate(gauged(layer.k, normed), tower.head_size, pass);
        k = ggml_view_2d(context_, k, k->ne[0], k->ne[2], k->nb[2], 0);
        finish("qkv", ggml_set_rows(context_, caches_[index].keys, k, pass.cells));
        finish("qkv", ggml_set_rows(context_, caches_[index].values, v, pass.cells));
    }

    Tensor rotate(Tensor rows, int head_size, const Pass & pass) {
        Tensor heads = ggml_reshape_3d(context_, rows, head_size, rows->ne[0] / head_size, rows->ne[1]);
        return ggml_rope_ext(context_, heads, pass.positions, nullptr, head_size, GGML_ROPE_TYPE_NEOX, 0, kRopeBase, 1,
                             0, 1, 0, 0);
    }

    // Attention is bidirectional, so every token of a pass has the same row.
    Tensor mask(const Pass & pass) {
        return finish("mask", ggml_repeat_4d(context_, pass.visible, pass.visible->ne[0], pass.cells->ne[0], 1, 1));
    }

    // The operands are [head size, heads, tokens, views]. The result has a row for each token.
    Tensor attend(Tensor q, Tensor k, Tensor v, Tensor mask) {
        const int64_t width = q->ne[0] * q->ne[1], tokens = q->ne[2] * q->ne[3];
        const float scale = 1 / std::sqrt(float(q->ne[0]));
        const auto swapped = [&](Tensor x) { return ggml_permute(context_, x, 0, 2, 1, 3); };
        if (model_.full_precision()) {
            Tensor scores = ggml_mul_mat(context_, swapped(k), swapped(q));
            Tensor weights = ggml_soft_max_ext(context_, scores, mask, scale, 0);
            Tensor out = ggml_mul_mat(context_, ggml_cont(context_, ggml_transpose(context_, swapped(v))), weights);
            return finish("attention", ggml_cont_2d(context_, swapped(out), width, tokens));
        }
        const auto halves = [&](Tensor x) {
            return x->type == GGML_TYPE_F16 ? x : ggml_cast(context_, x, GGML_TYPE_F16);
        };
        Tensor out =
            ggml_flash_attn_ext(context_, swapped(q), swapped(halves(k)), swapped(halves(v)), mask, scale, 0, 0);
        ggml_prec_set_acc(out, GGML_PREC_F32);
        return finish("attention", ggml_reshape_2d(context_, out, width, tokens));
    }

    // GELU of `x`, times `factor` if there is one.
    Tensor gelu(Tensor x, Tensor factor) {
        if (!model_.full_precision()) {
            return factor ? ggml_geglu_split(context_, x, factor) : ggml_gelu(context_, x);
        }
        // The CPU's own GELU is a table of halves. The tanh form equals x sigmoid(2 sqrt(2/pi) (x + 0.044715 x^3)).
        const float slope = float(2 * std::sqrt(2 / M_PI));
        Tensor cubic =
            ggml_mul(context_, ggml_scale_bias(context_, ggml_sqr(context_, x), slope * 0.044715f, slope), x);
        Tensor out = ggml_mul(context_, ggml_sigmoid(context_, cubic), x);
        return factor ? ggml_mul(context_, out, factor) : out;
    }

    Tensor layer_norm(const Norm & norm, Tensor x) { return modulate(norm[0], ggml_norm(context_, x, kEpsilon)); }
    Tensor rms_norm(const Affine & affine, Tensor x) { return modulate(affine, ggml_rms_norm(context_, x, kEpsilon)); }

    Tensor modulate(const Affine & affine, Tensor x) {
        x = ggml_mul(context_, x, affine.scale);
        return affine.shift ? ggml_add(context_, x, affine.shift) : x;
    }

    Tensor linear(const Linear & linear, Tensor x) { return apply(context_, linear, x); }

    // The maxima are found on the device, since copying every input to the host would take seconds.
    Tensor gauged(const Linear & product, Tensor x) {
        if (form_.measures) {
            if (std::exchange(gauged_input_, x) != x) {
                const int width = x->ne[0];
                Tensor maxima =
                    ggml_pool_2d(context_, ggml_abs(context_, x), GGML_OP_POOL_MAX, width, 1, width, 1, 0, 0);
                ggml_set_output(maxima);
                gauges.push_back({finish("amax", maxima), {}});
            }
            gauges.back().weights.push_back(product.weight);
        }
        return linear(product, x);
    }

    Tensor merge(const char * part, Tensor residual, Tensor branch, Tensor gate) {
        return finish(part, ggml_add(context_, gate ? ggml_mul(context_, branch, gate) : branch, residual));
    }

    // Adds a part to the graph, in this order, and names its nodes for the binding.
    Tensor finish(const char * part, Tensor result) {
        const int first = ggml_graph_n_nodes(program_.graph());
        program_.expand(result);
        for (int index = first; index < ggml_graph_n_nodes(program_.graph()); ++index) {
            ggml_format_name(ggml_graph_node(program_.graph(), index), "%s.%s", stage_, part);
        }
        return result;
    }

    Program & program_;
    ggml_context * context_;
    const Model & model_;
    const frt_policy_form & form_;
    const std::vector<Cache> & caches_;
    Tensor gauged_input_ = nullptr;
    const char * stage_ = "";
};

} // namespace

Outputs build_graph(Program & program, const Model & model, const frt_policy_form & form, const Inputs & inputs,
                    const std::vector<Cache> & caches) {
    Builder builder(program, model, form, caches);
    builder.prefix(builder.vision(inputs.patches), inputs.tokens, inputs.prefix);
    Tensor actions = builder.flow(inputs.noise, inputs.chunk);
    ggml_set_output(actions);
    return {actions, std::move(builder.gauges)};
}

size_t most_nodes(const Model & model) {
    constexpr size_t kNodesPerLayer = 80;
    return kNodesPerLayer * (model.vision.layers.size() + (1 + model.steps) * (model.expert.layers.size() + 1));
}

} // namespace pi05
