#include "match/walk.h"

#include <algorithm>
#include <numeric>

#include "ggml-impl.h"

namespace flashrt {

int Walk::next() const {
    int index = last_ + 1;
    while (index < site_->graph->n_nodes && is_idle(site_->graph->nodes[index])) {
        ++index;
    }
    return index;
}

Tensor Walk::peek() const {
    const int index = next();
    Tensor node = index < site_->graph->n_nodes ? site_->graph->nodes[index] : nullptr;
    return node && (node->flags & GGML_TENSOR_FLAG_COMPUTE) ? node : nullptr;
}

Tensor Walk::peek(ggml_op op) const {
    Tensor node = peek();
    return node && node->op == op ? node : nullptr;
}

Tensor Walk::take(ggml_op op, Tensor source) {
    Tensor node = peek(op);
    if (!node || node->type != GGML_TYPE_F32 || !is_aligned(node) || !ggml_is_contiguous(node) ||
        (source && origin(node->src[0]) != origin(source))) {
        return nullptr;
    }
    advance();
    return node;
}

Tensor Walk::take(ggml_unary_op op, Tensor source) {
    Tensor node = peek(GGML_OP_UNARY);
    return node && ggml_get_unary_op(node) == op ? take(GGML_OP_UNARY, source) : nullptr;
}

Tensor Walk::last_node() const {
    return site_->graph->nodes[last_];
}

void Walk::advance_over_view() {
    last_ += next() > last_ + 1 && site_->graph->nodes[last_ + 1]->src[0] == last_node();
}

bool Walk::decline(const char * reason) const {
    site_->reason = reason;
    return false;
}

bool Walk::stock_fuses(int first, std::initializer_list<Tensor> outputs, Tensor may_alias) const {
    ggml_tensor * const * nodes = site_->graph->nodes;
    std::vector<int> indices(last_ - first + 1), output_indices;
    std::vector<ggml_op> ops;
    std::iota(indices.begin(), indices.end(), first);
    for (int index : indices) {
        ops.push_back(nodes[index]->op);
        if (std::count(outputs.begin(), outputs.end(), nodes[index])) {
            output_indices.push_back(index);
        }
        for (Tensor source : nodes[index]->src) {
            const bool outside = source && source->op != GGML_OP_NONE && source != may_alias &&
                                 !std::count(nodes + first, nodes + index, source);
            if (outside &&
                std::any_of(outputs.begin(), outputs.end(), [&](Tensor out) { return overlap(out, source); })) {
                return false;
            }
        }
    }
    return ggml_can_fuse_subgraph_ext(site_->graph, indices.data(), indices.size(), ops.data(), output_indices.data(),
                                      output_indices.size());
}

bool Walk::precedes(Tensor t) const {
    ggml_tensor * const * nodes = site_->graph->nodes;
    return !std::count(nodes + site_->first, nodes + last_ + 1, viewed(t));
}

std::vector<Tensor> Walk::escaping() const {
    ggml_tensor * const * nodes = site_->graph->nodes;
    std::vector<Tensor> reads, found;
    for (int index = site_->first; index <= last_; ++index) {
        std::copy_if(nodes[index]->src, nodes[index]->src + GGML_MAX_SRC, std::back_inserter(reads),
                     [](Tensor t) { return t; });
    }
    const auto add = [&](Tensor node) {
        if (!precedes(node) && !ggml_is_empty(node)) {
            found.push_back(viewed(node));
        }
    };
    for (int index = site_->first; index <= last_; ++index) {
        Tensor node = nodes[index];
        const int uses = ggml_node_get_use_count(site_->graph, index);
        // A node that nothing reads is there for its own sake.
        if ((node->flags & GGML_TENSOR_FLAG_OUTPUT) || uses == 0 ||
            uses != std::count(reads.begin(), reads.end(), node)) {
            add(node);
        }
    }
    // An evaluation callback cuts the graph after the node it wants, and may then read a product's operands.
    if (last_ == site_->graph->n_nodes - 1 &&
        (nodes[last_]->op == GGML_OP_MUL_MAT || nodes[last_]->op == GGML_OP_MUL_MAT_ID)) {
        add(nodes[last_]->src[1]);
    }
    return found;
}

bool Walk::escapes(Tensor node) const {
    const std::vector<Tensor> nodes = escaping();
    return std::count(nodes.begin(), nodes.end(), node);
}

bool Walk::seal(const std::vector<Tensor> & written) const {
    for (Tensor node : escaping()) {
        if (!std::count(written.begin(), written.end(), node)) {
            return decline("a value inside the window is read outside it");
        }
    }
    ggml_tensor * const * nodes = site_->graph->nodes;
    // The scheduler's copy of a matrix, or of its experts' scales, is free once its node has run. A window writes
    // sooner.
    for (int index = site_->first; index <= last_; ++index) {
        Tensor node = nodes[index];
        const bool reads_weights = (is_product(node) && !is_rotation(node)) ||
                                   (node->op == GGML_OP_REPEAT && viewed(node->src[0])->op == GGML_OP_NONE);
        if (reads_weights &&
            std::any_of(written.begin(), written.end(), [&](Tensor out) { return overlap(out, node->src[0]); })) {
            return decline("an output overwrites a copy of the weights");
        }
    }
    if (site_->forks && std::any_of(nodes + site_->first, nodes + last_ + 1, site_->forks)) {
        return decline("the host forks streams inside the window");
    }
    return true;
}

} // namespace flashrt
