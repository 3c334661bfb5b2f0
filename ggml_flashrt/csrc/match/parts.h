// The runs of nodes that several matchers look for. Each `take_` leaves the walk where it was if it finds none.
#pragma once

#include <optional>

#include "match/walk.h"
#include "plan/plans.h"

namespace flashrt {

// RMS_NORM and MUL.
struct NormPart {
    Tensor in, weight, out;
    Norm norm;
};
std::optional<NormPart> take_norm(Walk & walk, Tensor source = nullptr);

// Whether two products can share a staged input. A calibration gives the same scale to those that read the same.
bool round_input_alike(const Matrix & one, const Matrix & other);

// An NVFP4 or FP8 MUL_MAT or MUL_MAT_ID, then its `.scale` and its bias where it has them.
struct ProjectionPart {
    Tensor in, ids, out;
    Matrix matrix;
    GivenIds given;
    int tokens;
    bool constant;    // weights, scale and bias
    bool scale_fused; // stock applies the scale in the product's kernel, or there is none
};
std::optional<ProjectionPart> take_projection(Walk & walk, ggml_op op, Tensor source = nullptr);

// A projection that stands alone in stock too, so that its scale and bias round as ours do.
std::optional<ProjectionPart> take_lone_projection(Walk & walk, ggml_op op, Tensor source = nullptr);

// Gate and up projections of one input, and SwiGLU.
struct GluPart {
    ProjectionPart gate, up;
    Tensor out;
};
std::optional<GluPart> take_glu(Walk & walk, ggml_op op, Tensor source);

// An optional SCALE and the ADD of a residual. With no such nodes, the merge just stores `branch`.
struct MergePart {
    Tensor out;
    Merge merge;
};
MergePart take_merge(Walk & walk, Tensor branch);

Affine affine_of(Tensor scale);

// Whether a one-token kernel can hold an input row of this width beside rows of `sides` matrices. Declines if not.
bool fits_stream(const Walk & walk, int width, Norm norm, int sides = 1);

} // namespace flashrt
