// recurrent: a gated delta net from its norm on, or Mamba-2 from its convolution on, up to the output projection.
#include <algorithm>
#include <tuple>

#include "ggml-impl.h"
#include "match/matchers.h"
#include "match/state.h"
#include "match/stock_rules.h"

namespace flashrt {
namespace {

constexpr int kKeySize = RecurrentPlan::kKeySize;

// What both kinds do alike. After a refusal it is of no use.
class Mixer {
protected:
    explicit Mixer(Walk & walk, RecurrentPlan::Kind kind) : walk_(walk), plan_{kind} { plan_.constant = true; }

    // The next node, if it has this op and its first operand is all of `source`.
    template <typename Op>
    Tensor after(Tensor source, Op op) {
        return source ? walk_.take(op, source) : nullptr;
    }

    // The same for a node whose second operand has `count` of the model's weights, which go to `weights`.
    Tensor with_weights(Tensor source, ggml_op op, int64_t count, const float *& weights) {
        Tensor node = after(source, op), operand = node ? node->src[1] : nullptr;
        if (!is_floats(operand, count) || !is_aligned(operand) || operand->op != GGML_OP_NONE) {
            return nullptr;
        }
        weights = data_of(operand);
        operands_.push_back(operand);
        plan_.constant &= is_constant(operand);
        return node;
    }

    // The same where ggml repeats those weights over the node's later axes.
    Tensor with_row(Tensor source, ggml_op op, int64_t count, const float *& weights) {
        Tensor node = with_weights(source, op, count, weights);
        return node && node->ne[0] == count && node->src[1]->ne[0] == count ? node : nullptr;
    }

    // Whether `t` shows [sequence][step][heads][size] of rows that lie `stride` apart in `base`.
    bool shows_heads(Tensor t, Tensor base, int64_t size, int64_t heads, int64_t stride) const {
        return shows(t, base, offset_of(t), {size, heads, plan_.steps(), plan_.sequences},
                     {1, size, stride, stride * plan_.steps()});
    }

    // Takes the history, which `gathered` holds, and the new tokens, which are a part of a product's rows.
    bool take_window(Tensor gathered) {
        window_ = take_history(walk_, plan_, written_);
        Tensor fresh = window_ ? window_->src[1] : nullptr;
        if (!fresh || (gathered && origin(window_->src[0]) != gathered) || !ggml_is_contiguous(window_->src[0])) {
            return false;
        }
        product_ = viewed(fresh);
        const int64_t stride = ggml_nelements(product_) / plan_.tokens;
        plan_.inputs[RecurrentPlan::mixed] = {data_of(fresh), int(stride)};
        return shows(fresh, product_, offset_of(fresh), {plan_.steps(), window_->ne[1], plan_.sequences, 1},
                     {stride, 1, stride * plan_.steps()});
    }

    bool take_convolution() {
        const int64_t channels = window_->ne[1];
        Tensor sum = with_weights(window_, GGML_OP_SSM_CONV, RecurrentPlan::kTaps * channels, plan_.taps);
        if (sum && walk_.peek(GGML_OP_ADD)) {
            sum = with_row(sum, GGML_OP_ADD, channels, plan_.tap_bias);
        }
        return (convolved_ = after(sum, GGML_UNARY_OP_SILU));
    }

    // Sets the sizes from the views of the convolution that the scan reads.
    bool split(Tensor queries, Tensor keys, Tensor values) {
        plan_.head_size = values->ne[0];
        plan_.heads = values->ne[1];
        plan_.groups = keys->ne[1];
        plan_.first_query = offset_of(queries);
        plan_.first_key = offset_of(keys);
        plan_.first_value = offset_of(values);
        const int channels = convolved_->ne[0], all_keys = plan_.groups * kKeySize;
        const int first = std::min(plan_.first_query, plan_.first_key);
        const bool tiled = channels == plan_.channels() && std::abs(plan_.first_query - plan_.first_key) == all_keys &&
                           (first ? first == plan_.columns() && !plan_.first_value : plan_.first_value == 2 * all_keys);
        return (tiled && plan_.heads % plan_.groups == 0 &&
                shows_heads(queries, convolved_, kKeySize, plan_.groups, channels) &&
                shows_heads(keys, convolved_, kKeySize, plan_.groups, channels) &&
                shows_heads(values, convolved_, plan_.head_size, plan_.heads, channels)) ||
               walk_.decline("the keys do not have 128 values, or do not lie beside the queries and the values");
    }

    // Takes a norm whose weights repeat with each token or more often.
    Tensor take_out_norm(Tensor source) {
        Tensor norm = walk_.take(GGML_OP_RMS_NORM), mul = norm ? walk_.peek(GGML_OP_MUL) : nullptr;
        if (!mul || origin(norm->src[0]) != source || mul->src[1]->ne[0] != norm->ne[0] || norm->ne[0] % 4 ||
            norm->ne[0] > kMaxNormWidth || norm->ne[0] * norm->ne[1] != plan_.columns() ||
            !ggml_is_matrix(mul->src[1])) {
            return nullptr;
        }
        plan_.norm_width = norm->ne[0];
        plan_.norm_weights = ggml_nelements(mul->src[1]);
        plan_.out_norm.eps = ggml_get_op_params_f32(norm, 0);
        return with_weights(norm, GGML_OP_MUL, plan_.norm_weights, plan_.out_norm.weight);
    }

    bool finish(Tensor out, Plan & plan) {
        if (!out || viewed(sources_)->op != GGML_OP_NONE || ggml_nelements(sources_) != plan_.sequences) {
            return false;
        }
        operands_.insert(operands_.end(), written_.begin(), written_.end());
        if (std::any_of(operands_.begin(), operands_.end(), [&](Tensor t) { return overlap(out, t); })) {
            return walk_.decline("the output overwrites an operand");
        }
        plan_.sources = data_of<int32_t>(sources_);
        plan_.out = data_of(out);
        plan_.overwrites_sources = !plan_.gathered && overlap(out, sources_);
        plan_.overwrites_gate = plan_.gathered && overlap(out, product_);
        plan = plan_;
        written_.push_back(out);
        return walk_.seal(written_);
    }

    Walk & walk_;
    RecurrentPlan plan_;
    Tensor sources_ = nullptr, product_ = nullptr, window_ = nullptr, convolved_ = nullptr;
    std::vector<Tensor> written_, operands_;
};

class DeltaNet : Mixer {
public:
    explicit DeltaNet(Walk & walk) : Mixer(walk, RecurrentPlan::delta_net) {}

    bool match(Plan & plan) {
        norm_ = take_norm(walk_);
        Tensor history = norm_ ? take_gather(walk_, plan_.history, sources_, written_) : nullptr;
        Tensor mixed = history ? take_product(RecurrentPlan::mixed) : nullptr;
        if (!mixed || !take_window(history) || product_ != mixed || mixed->ne[0] != window_->ne[1] ||
            ggml_nrows(norm_->in) != plan_.tokens) {
            return false;
        }
        plan_.x = data_of(norm_->in);
        plan_.norm = norm_->norm;
        plan_.constant &= is_constant(norm_->weight);

        Tensor state = take_gather(walk_, plan_.state, sources_, written_);
        Tensor queries = state && take_convolution() ? take_unit() : nullptr, keys = queries ? take_unit() : nullptr;
        Tensor rates = keys ? take_product(RecurrentPlan::rate) : nullptr;
        const int heads = rates ? rates->ne[0] : 0;
        rates = after(with_row(rates, GGML_OP_ADD, heads, plan_.rate_bias), GGML_UNARY_OP_SOFTPLUS);
        rates = with_row(rates, GGML_OP_MUL, heads, plan_.decay);
        Tensor strengths = rates ? after(take_product(RecurrentPlan::strength), GGML_UNARY_OP_SIGMOID) : nullptr;
        Tensor scan = strengths ? after(queries, GGML_OP_GATED_DELTA_NET) : nullptr;
        if (!scan || scan->src[0] != queries || scan->src[1] != keys || origin(scan->src[3]) != rates ||
            scan->src[3]->ne[0] != 1 || origin(scan->src[4]) != strengths || origin(scan->src[5]) != state ||
            !split(queries->src[0]->src[0], keys->src[0]->src[0], scan->src[2]) || plan_.heads != heads ||
            plan_.head_size != kKeySize || !take_state_store(walk_, scan, plan_, written_)) {
            return false;
        }

        Tensor norm = walk_.peek(GGML_OP_RMS_NORM), read = norm ? norm->src[0] : nullptr;
        if (!read || offset_of(read) || !shows_heads(read, scan, kKeySize, heads, plan_.columns())) {
            return false;
        }
        Tensor normed = take_out_norm(origin(read));
        Tensor gate = normed ? after(take_product(RecurrentPlan::gate), GGML_UNARY_OP_SILU) : nullptr;
        Tensor out = gate ? walk_.take(GGML_OP_MUL) : nullptr;
        return out && other_operand(out, normed) == gate && ggml_are_same_shape(normed, gate) && finish(out, plan);
    }

private:
    Tensor take_product(RecurrentPlan::Input input) {
        const bool small = input == RecurrentPlan::rate || input == RecurrentPlan::strength;
        const auto part = take_lone_projection(walk_, GGML_OP_MUL_MAT, norm_->out, small);
        if (!part || (part->matrix.format == GGML_TYPE_F32 && !walk_.exact() && part->out != part->product)) {
            return nullptr;
        }
        plan_.matrices[input] = part->matrix;
        plan_.constant &= part->constant;
        return part->out;
    }

    // Takes the norm of the queries or the keys, which must be alike.
    Tensor take_unit() {
        Tensor norm = walk_.take(GGML_OP_RMS_NORM), scale = after(norm, GGML_OP_SCALE);
        if (!scale || scale->src[0] != norm || affine_of(scale).offset != 0.0f) {
            return nullptr;
        }
        const std::pair found{ggml_get_op_params_f32(norm, 0), affine_of(scale).factor};
        const bool alike = !plan_.unit_scale || found == std::pair{plan_.unit_eps, plan_.unit_scale};
        std::tie(plan_.unit_eps, plan_.unit_scale) = found;
        return alike && plan_.unit_scale ? scale : nullptr;
    }

    std::optional<NormPart> norm_;
};

class Mamba : Mixer {
public:
    explicit Mamba(Walk & walk) : Mixer(walk, RecurrentPlan::mamba) {}

    bool match(Plan & plan) {
        if (!take_window(nullptr) || window_->src[0]->type != GGML_TYPE_F32) {
            return false;
        }
        plan_.gathered = data_of(window_->src[0]);
        Tensor clearing = take_clearing(walk_, written_);
        Tensor rates = take_convolution() ? take_part(RecurrentPlan::rate) : nullptr;
        const int heads = rates ? rates->ne[0] : 0;
        Tensor biased = with_row(rates, GGML_OP_ADD, heads, plan_.rate_bias);
        Tensor scan = biased ? walk_.take(GGML_OP_SSM_SCAN) : nullptr;
        walk_.take(GGML_OP_GET_ROWS); // with several sequences, the host gathers states that it then copies none of
        if (!scan || scan->src[2] != biased || !split(scan->src[5], scan->src[4], scan->src[1]) ||
            plan_.heads != heads || !is_weight_of_heads(scan->src[3]) ||
            !read_from(plan_.state, scan->src[0], plan_.columns() * kKeySize, clearing) ||
            !shows(rates->src[0], product_, offset_of(rates->src[0]), {heads, plan_.steps(), plan_.sequences, 1},
                   {1, stride(), stride() * plan_.steps()}) ||
            !take_state_store(walk_, scan, plan_, written_)) {
            return false;
        }
        sources_ = scan->src[6];
        plan_.decay = data_of(scan->src[3]);

        Tensor gate = take_part(RecurrentPlan::gate), skipped = gate ? walk_.take(GGML_OP_MUL) : nullptr;
        Tensor sum = skipped ? walk_.take(GGML_OP_ADD) : nullptr, gated = sum ? after(gate, GGML_OP_GLU) : nullptr;
        if (!gated || !shows_heads(gate->src[0], product_, plan_.head_size, heads, stride()) ||
            !is_aligned(gate->src[0]) || stride() % 4 || skipped->src[0] != scan->src[1] ||
            !is_weight_of_heads(skipped->src[1]) || sum->src[1] != skipped || offset_of(sum->src[0]) ||
            !shows_heads(sum->src[0], scan, plan_.head_size, heads, plan_.columns()) || gated->src[1] != sum ||
            ggml_get_glu_op(gated) != GGML_GLU_OP_SWIGLU || ggml_get_op_params_i32(gated, 1)) {
            return false;
        }
        plan_.skip = data_of(skipped->src[1]);
        Tensor out = take_out_norm(gated);
        return out && !stock_may_fuse(out, walk_.peek()) && finish(out, plan);
    }

private:
    int64_t stride() const { return plan_.inputs[RecurrentPlan::mixed].stride; }

    // Takes the CONT of a part of the product's rows.
    Tensor take_part(RecurrentPlan::Input input) {
        Tensor copy = walk_.take(GGML_OP_CONT);
        plan_.inputs[input] = {copy ? data_of(copy->src[0]) : nullptr, int(stride())};
        return copy && ggml_are_same_shape(copy, copy->src[0]) ? copy : nullptr;
    }

    bool is_weight_of_heads(Tensor t) {
        operands_.push_back(t);
        plan_.constant &= is_constant(t);
        return is_floats(t, plan_.heads) && t->ne[1] == plan_.heads && t->op == GGML_OP_NONE;
    }
};

} // namespace

bool match_recurrent(Walk & walk, Plan & plan) {
    return walk.peek(GGML_OP_CONCAT) ? Mamba(walk).match(plan) : DeltaNet(walk).match(plan);
}

} // namespace flashrt
