// The FFN of one token, dense or routed or both, with stock's bits.
#pragma once

#include "kernels/matvec/share.h"
#include "plan/activation.h"

namespace flashrt::one_token {

// Norm, router logits, and the normed row prepared for the experts.
struct RouterArgs {
    Input input;
    Router router;
    float * logits; // of the experts, then of the shared expert's gate
    char * prepared;
    bool constant;
    int stock_threads = 0;

    constexpr int rows() const { return router.weights.rows + (router.shared_gate != nullptr); }
    constexpr int row_floats() const { return input.width * (router.norm_weight ? 2 : 1); }
};
Grid configure(RouterArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const RouterArgs & args);

// Where a kernel gets the token's experts. With no slots, there are none.
struct RouteSource {
    Gating gating;
    const float * logits = nullptr; // null if the route is given as `ids` and `weights`
    bool shared_gate = false;
    const int32_t * ids = nullptr;
    const float * weights = nullptr;
};

// The activation of gate and up: of a dense FFN, then of each chosen expert. `hidden` takes their rows in that order.
struct GluArgs {
    Input input;
    Share share; // gate before up
    Activation activation;
    RouteSource route;
    float * hidden = nullptr;
    // A given route is copied here, since the FFN's output may take its place.
    int32_t * kept_ids = nullptr;
    float * kept_weights = nullptr;
    bool constant = false;
};
Grid configure(GluArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const GluArgs & args);

// The shared and the routed down projection, their weighted sum and the residual. It must follow a GLU kernel.
struct DownArgs {
    const float * hidden;
    Weights shared, routed;
    RouteSource route;
    Rescale rescale;
    Merge merge;

    // What configure finds:
    Share share;
    InputForm shared_form = {}, routed_form = {};
    int routed_base = 0; // the offset that the hidden row's first value would have in the routed form
};
Grid configure(DownArgs & args, const Device & device);
void launch(const Queue & queue, const Grid & grid, const DownArgs & args);

} // namespace flashrt::one_token
