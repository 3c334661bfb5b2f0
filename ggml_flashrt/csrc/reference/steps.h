// The steps that several windows have.
#pragma once

#include "reference/weights.h"
#include "reference/windows.h"

namespace flashrt::reference {

double dot(const float * weights, const Row & in);

double sigmoid(double x);

// Divides each run of `width` values by its root mean square.
void divide_by_rms(Row & x, int width, double eps);

// RMS norm of each run of `width` values. Without a norm, `x` itself.
Row normalize(const Memory & memory, const Norm & norm, Row x, int width);

// The same for a whole row, with a shift.
Row normalize(const Memory & memory, const Norm & norm, const NormShift & shift, Row x);

// Checks that a staged row is `exact` rounded to the nearest BF16, and returns the staged values.
Row check_rounding(Inspection & inspection, const std::string & stage, const Row & exact, const batched::Bf16 * staged,
                   size_t row);

// The chosen channels of an expert's matrix times `in`, with scale and bias.
Row project(const Memory & memory, const Weights & matrix, int expert, const Row & in, const Indices & channels);

// Compares the chosen channels of a row of `merge.out` with the merge of `values`. `residual` is a whole row.
void check_merge(const Memory & memory, Tally & tally, const Merge & merge, size_t row, int width,
                 const Indices & channels, Row values, const Row & residual);

// Checks sampled channels of a row of `merge.out`, which is `matrix` times `in`, merged.
void check_product(Inspection & inspection, Tally & tally, const Weights & matrix, int expert, const Row & in,
                   const Merge & merge, size_t row, const Row & residual = {});

// A token's experts; for a dense matrix, expert 0 alone.
Indices given_experts(const Memory & memory, const GivenIds & given, int token);

} // namespace flashrt::reference
