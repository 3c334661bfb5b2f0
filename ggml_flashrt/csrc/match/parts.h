// The runs of nodes that several matchers look for. Each `take_` leaves the walk where it was if it finds none.
#pragma once

#include <optional>

#include "match/walk.h"
#include "plan/plans.h"

namespace flashrt {

// RMS_NORM and MUL. With `may_scale`, a SCALE may lie between them.
struct NormPart {
    Tensor in, weight, out;
    Norm norm;
    float gain;
    NormShift shift;
};
std::optional<NormPart> take_norm(Walk & walk, Tensor source = nullptr, bool may_scale = false);

// The same for any input whose rows are aligned.
std::optional<NormPart> take_strided_norm(Walk & walk, Tensor source = nullptr, bool may_scale = false);

// As `take_norm`, or in a batch a NORM or an RMS_NORM, its MUL, and the ADD of a bias.
std::optional<NormPart> take_shifted_norm(Walk & walk);

// The size of the Hadamard transform that this node is, if stock's kernel for a warp takes it. Otherwise zero.
int rotation_size(Tensor node);

// What a GET_ROWS of a table of floats reads.
std::optional<RowOperand> gather_of(Tensor node);

// Whether two products can share a staged input. A calibration gives the same scale to those that read the same.
bool round_input_alike(const Weights & one, const Weights & other);

// The weights of a product, without a scale or a bias.
Weights weights_of(Tensor weight);

// A MUL_MAT or MUL_MAT_ID that a kernel can take, then its `.scale` and its bias where it has them.
struct ProjectionPart {
    Tensor product, in, ids, out;
    Weights matrix;
    GivenIds given;
    int tokens;
    bool constant;    // weights, scale and bias
    bool scale_fused; // stock applies the scale in the product's kernel, or there is none
};
// With `is_small`, a batch takes F32 weights too.
std::optional<ProjectionPart> take_projection(Walk & walk, ggml_op op, Tensor source = nullptr, bool is_small = false);

// Takes the ADD or ADD_ID of a model's bias to `out`, which moves on.
Tensor take_bias(Walk & walk, Tensor product, Tensor & out);

// A projection that stands alone in stock too, so that its scale and bias round as ours do.
std::optional<ProjectionPart> take_lone_projection(Walk & walk, ggml_op op, Tensor source = nullptr,
                                                   bool is_small = false);

// Gate and up projections of one input and their GLU, or one projection and an activation of one argument.
struct GluPart {
    ProjectionPart gate;
    Weights up;
    Activation activation;
    Tensor out;
    bool constant;
};
std::optional<GluPart> take_glu(Walk & walk, ggml_op op, Tensor source);

// An optional SCALE and the ADD of a residual. With no such nodes, the merge just stores `branch`.
struct MergePart {
    Tensor out;
    Merge merge;
    Tensor residual = nullptr;
};
MergePart take_merge(Walk & walk, Tensor branch);

Affine affine_of(Tensor scale);

} // namespace flashrt
