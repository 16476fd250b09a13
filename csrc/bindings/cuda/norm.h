// The norm op, for the ops that are made of it.
#pragma once

#include "bindings/cuda/row_layout.h"
#include "norm/norm.h"

namespace flash_ext::bindings {

void describe_rms(NormProblem& problem, RowLayout& layout, const Tensor& x, const OptionalTensor& weight,
                  double eps, double weight_offset);

Tensor rms_norm(const Tensor& x, const OptionalTensor& weight, double eps, double weight_offset,
                bool round_before_weight, std::optional<ScalarType> out_dtype);

}  // namespace flash_ext::bindings
