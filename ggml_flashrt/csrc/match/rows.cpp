// rows: any run of small row-wise nodes, as one row program. It has stock's bits for any number of tokens.
#include <algorithm>
#include <climits>

#include "ggml-impl.h"
#include "match/matchers.h"
#include "match/parts.h"
#include "match/stock_rules.h"

namespace flashrt {
namespace {

// How `t` is read when ggml repeats it to the shape of `node`.
std::optional<RowOperand> operand_of(Tensor t, Tensor node) {
    const bool spread = t->ne[0] == 1;
    const auto stride_of = [&](int axis) { return int64_t(t->ne[axis] == 1 ? 0 : t->nb[axis] / sizeof(float)); };
    int axis = 0;
    int64_t run = 1, stride = -1, runs = 1;
    for (; axis < GGML_MAX_DIMS; run *= node->ne[axis++]) {
        const bool whole = t->ne[axis] == node->ne[axis] && (t->ne[axis] == 1 || stride_of(axis) == run);
        if (spread ? t->ne[axis] != 1 : !whole) {
            break;
        }
    }
    for (; axis < GGML_MAX_DIMS; runs *= node->ne[axis++]) {
        stride = stride < 0 && node->ne[axis] > 1 ? stride_of(axis) : stride;
        if (node->ne[axis] > 1 && (stride_of(axis) != stride * runs || (stride && t->ne[axis] != node->ne[axis]))) {
            return {};
        }
    }
    stride = std::max<int64_t>(stride, 0);
    if (t->type != GGML_TYPE_F32 || run % 4 || stride * runs > INT_MAX || (!spread && (stride % 4 || !is_aligned(t)))) {
        return {};
    }
    return RowOperand{data_of(t), int(run), int(stride), spread};
}

// The nodes taken so far, and their program.
class Chain {
public:
    explicit Chain(const Walk & walk) : walk(walk) {}

    Walk walk;
    RowsPlan plan;

    // After a refusal, the chain is of no use.
    bool grow() {
        const int first = walk.next();
        node_ = walk.peek();
        if (!node_ || node_->view_src || !walk.take(node_->op) || plan.count + 2 > RowsPlan::kMostSteps ||
            ggml_nelements(node_) > INT_MAX || (value_ && ggml_nelements(node_) != plan.values) ||
            (value_ && node_->op == GGML_OP_RMS_NORM && walk.site().starts_window(first)) || !add_steps()) {
            return false;
        }
        plan.values = ggml_nelements(node_);
        plan.out = data_of(node_);
        plan.overwrites_operand = std::any_of(reads_.begin(), reads_.end(), [&](Tensor t) {
            return overlap(node_, viewed(t)) && !(t->data == node_->data && is_floats(t, plan.values) && !gathers_);
        });
        value_ = node_;
        return true;
    }

    bool can_end() const { return !held_ && !stock_may_fuse(value_, walk.peek()) && walk.seal({value_}); }

private:
    bool add_steps() {
        Tensor source = node_->src[0];
        switch (node_->op) {
        case GGML_OP_GET_ROWS:
            reads_.push_back(node_->src[1]);
            gathers_ = true;
            return walk.precedes(node_->src[1]) && load(source, gather_of(node_));
        case GGML_OP_CONT:
            return start(source);
        case GGML_OP_ADD:
        case GGML_OP_MUL:
            return add_binary();
        case GGML_OP_SCALE:
            return start(source) && add({RowStep::scale, {}, affine_of(node_)});
        case GGML_OP_RMS_NORM:
            if (!stock_norms_by_quads(source) || (plan.width && plan.width != node_->ne[0])) {
                return false;
            }
            plan.width = node_->ne[0];
            return !rotates_ && start(source) && (plan.add_norm(ggml_get_op_params_f32(node_, 0)), true);
        case GGML_OP_MUL_MAT:
            rotates_ = true;
            return !plan.width && rotation_size(node_) && node_->ne[0] <= RowsPlan::kMostRotated &&
                   start(node_->src[1]) &&
                   add({RowStep::rotate, {}, {rotation_factor(node_->ne[0])}, int(node_->ne[0])});
        case GGML_OP_UNARY:
            for (const auto & [unary, op] : {std::pair{GGML_UNARY_OP_SILU, RowStep::silu},
                                             {GGML_UNARY_OP_SIGMOID, RowStep::sigmoid},
                                             {GGML_UNARY_OP_TANH, RowStep::tanh}}) {
                if (ggml_get_unary_op(node_) == unary) {
                    return start(source) && add({op});
                }
            }
            return false;
        default:
            return false;
        }
    }

    bool add_binary() {
        const bool swapped = is(value_, node_->src[1]) && !is(value_, node_->src[0]);
        Tensor own = node_->src[swapped], other = node_->src[!swapped];
        const bool follows = is(value_, own);
        if (!start(own)) {
            return false;
        }
        std::optional<RowOperand> operand = RowOperand{};
        if (is(held_, other)) {
            held_ = nullptr;
        } else {
            operand = walk.precedes(other) ? operand_of(other, node_) : std::nullopt;
            reads_.push_back(other);
        }
        const bool weighs = follows && node_->op == GGML_OP_MUL && value_->op == GGML_OP_RMS_NORM;
        const bool shifts = follows && node_->op == GGML_OP_ADD && stock_fuses_norm_and_add(walk);
        if (!operand || ((weighs || shifts) && other->ne[0] != plan.width)) {
            return false;
        }
        if (shifts) {
            plan.steps[plan.count - 1].op = RowStep::mul_add;
        }
        return add({node_->op == GGML_OP_ADD ? RowStep::add : RowStep::mul, *operand});
    }

    bool is(Tensor value, Tensor t) const { return value && origin(t) == value; }

    // Makes `t` the current value.
    bool start(Tensor t) { return is(value_, t) || load(t, operand_of(t, t)); }

    bool load(Tensor t, std::optional<RowOperand> operand) {
        if (held_ || !operand || !walk.precedes(t)) {
            return false;
        }
        held_ = value_;
        reads_.push_back(t);
        return add({RowStep::load, *operand});
    }

    bool add(const RowStep & step) { return plan.add(step), true; }

    Tensor node_ = nullptr, value_ = nullptr, held_ = nullptr;
    std::vector<Tensor> reads_;
    bool gathers_ = false, rotates_ = false;
};

} // namespace

bool match_rows(Walk & walk, Plan & plan) {
    bool found = false;
    for (Chain chain(walk); chain.grow();) {
        if (chain.can_end()) {
            walk = chain.walk;
            plan = chain.plan;
            found = true;
        }
    }
    return found || walk.decline(nullptr);
}

} // namespace flashrt
