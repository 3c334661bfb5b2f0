// A matcher's cursor over a graph. It takes computing nodes in order and steps over idle ones; copy it to backtrack.
#pragma once

#include <functional>
#include <initializer_list>
#include <vector>

#include "match/tensors.h"
#include "plan/plans.h"

namespace flashrt {

// Where a match is tried, and on what terms.
struct Site {
    const ggml_cgraph * graph;
    int first;
    Device device;
    int least_tokens = 1, most_tokens = 1;
    Level level = Level::exact;
    bool with_stage = true; // the window's optional stage is switched on
    int most_attention_sequences = 0;
    // What kernels can read and write: each of the first two gives a reason, or null.
    const char * (*product_refusal)(const Weights &, int tokens, Level, const Device &) = nullptr;
    const char * (*cache_refusal)(const AttentionPlan &, const Device &) = nullptr;
    bool (*stores_to)(CacheType) = nullptr;
    std::function<bool(Tensor)> forks;      // whether the host starts other streams after this node
    std::function<bool(int)> starts_window; // whether a window wider than a row program matches at this node
    std::function<Splitting(Tensor, const AttentionPlan &)> stock_splitting;
    // Null for a weight whose product does not run in FP8. A window takes only such products, or only the others.
    std::function<const Fp8Product *(Tensor)> fp8_of;
    bool fp8 = false;
    int least_fp8_tokens = 0;
    const char * reason = nullptr; // why the matcher declined, if the site looked like its own
};

class Walk {
public:
    explicit Walk(Site & site) : site_(&site), last_(site.first - 1) {}

    const Site & site() const { return *site_; }

    // Index of the last node taken.
    int last() const { return last_; }

    Tensor last_node() const;

    // Index of the next computing node.
    int next() const;

    // The next computing node, or null. With an op, only if it has that one.
    Tensor peek() const;
    Tensor peek(ggml_op op) const;

    // Takes the next node if it has this op, gives aligned F32 rows back to back, and reads all of `source` first.
    Tensor take(ggml_op op, Tensor source = nullptr);

    // The same for a UNARY of this kind.
    Tensor take(ggml_unary_op op, Tensor source);

    // Takes the node that peek returned.
    void advance() { last_ = next(); }

    // Takes the very next node if it is a view of the last one.
    void advance_over_view();

    bool decline(const char * reason) const;

    // Whether the bits must be stock's.
    bool exact() const { return site_->level == Level::exact; }

    bool takes_tokens(int64_t tokens) const { return tokens >= site_->least_tokens && tokens <= site_->most_tokens; }

    // Whether stock runs the nodes from `first` to the last one taken as one kernel, provided that it knows their
    // pattern. Stock's fusions round differently, and it fuses only if no output overlaps an input.
    bool stock_fuses(int first, std::initializer_list<Tensor> outputs, Tensor may_alias = nullptr) const;

    // Whether `t` holds its value before the window starts.
    bool precedes(Tensor t) const;

    // Whether anything but the nodes taken reads `node`, directly or through a view.
    bool escapes(Tensor node) const;

    // Ends a match: declines if a value that the window does not write is needed elsewhere.
    bool seal(const std::vector<Tensor> & written) const;

private:
    std::vector<Tensor> escaping() const;

    Site * site_;
    int last_;
};

} // namespace flashrt
