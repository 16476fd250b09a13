#include "bindings/cuda/norm.h"

#include <torch/csrc/stable/ops.h>

#include <tuple>

namespace flash_ext::bindings {
namespace {

using OptionalType = std::optional<ScalarType>;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// Scratch memory for one launch.
class Workspace {
 public:
  Workspace(const DeviceScope& scope, int64_t floats) {
    if (floats > 0) tensor_ = scope.empty({floats}, ScalarType::Float);
  }
  float* data() const { return tensor_ ? static_cast<float*>(tensor_->data_ptr()) : nullptr; }

 private:
  OptionalTensor tensor_;
};

void describe_layer(NormProblem& problem, RowLayout& layout, const Tensor& x, const OptionalTensor& weight,
                    double eps) {
  describe_rms(problem, layout, x, weight, eps, 0.0);
  problem.form = NormForm::kModulated;
  problem.centered = true;
}

void describe_modulated(NormProblem& problem, RowLayout& layout, const Tensor& x, const Tensor& scale,
                        double eps, bool centered) {
  layout.add(problem.x, x);
  layout.add(problem.weight, scale);
  problem.form = NormForm::kModulated;
  problem.eps = static_cast<float>(eps);
  problem.weight_offset = 1.0f;
  problem.centered = centered;
}

void run_forward(const DeviceScope& scope, RowLayout& layout, NormForward& problem) {
  if (layout.empty()) return;
  problem.space = layout.finish();
  const Workspace workspace(scope, workspace_floats(problem));
  throw_if_error(run_norm(problem, workspace.data(), scope.stream()));
}

void run_backward(const DeviceScope& scope, RowLayout& layout, NormBackward& problem, DimSet shared_dims) {
  if (layout.empty()) return;
  problem.space = layout.finish(shared_dims);
  const Workspace workspace(scope, workspace_floats(problem, scope.info()));
  throw_if_error(run_norm(problem, scope.info(), workspace.data(), scope.stream()));
}

// The gradient of a weight or a shift, which sums over rows.
Tensor summed_gradient(const DeviceScope& scope, const RowLayout& layout, Rows& rows, Sizes sizes,
                       ScalarType type) {
  Tensor gradient = scope.empty(sizes, type);
  rows = dense_rows(gradient.data_ptr(), dtype_of(gradient), layout.width());
  if (layout.empty()) torch::stable::zero_(gradient);
  return gradient;
}

std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual, const OptionalTensor& weight,
                                        double eps, double weight_offset, bool round_before_weight,
                                        OptionalType out_dtype) {
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  NormForward problem = {};
  describe_rms(problem, layout, x, weight, eps, weight_offset);
  problem.form = NormForm::kResidual;
  problem.round_before_weight = round_before_weight;
  layout.add(problem.residual, residual);
  const Tensor out = layout.add_output(problem.out, out_dtype.value_or(x.scalar_type()));
  const Tensor sum = layout.add_output(problem.sum, residual.scalar_type());
  run_forward(scope, layout, problem);
  return {out, sum};
}

Gradients rms_norm_bwd(const Tensor& dout, const OptionalTensor& dsum, const Tensor& x,
                       const OptionalTensor& weight, double eps, double weight_offset, bool weight_grad,
                       OptionalType copy_dtype) {
  require(weight || !weight_grad, "weight_grad needs a weight");
  require(!copy_dtype || (dsum && copy_dtype != x.scalar_type()),
          "copy_dtype needs dsum, and is not x's type");
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  NormBackward problem = {};
  describe_rms(problem, layout, x, weight, eps, weight_offset);
  problem.form = dsum ? NormForm::kResidual : NormForm::kPlain;
  problem.segments = 1;
  layout.add(problem.dout, dout);
  layout.add_if_given(problem.dsum, dsum);
  const auto unused = [&] { return scope.empty({0}, x.scalar_type()); };
  const Gradients gradients = {
      layout.add_output(problem.dx, x.scalar_type()),
      weight_grad ? summed_gradient(scope, layout, problem.dweight, weight->sizes(), weight->scalar_type())
                  : unused(),
      copy_dtype ? layout.add_output(problem.dx_copy, *copy_dtype) : unused()};
  run_backward(scope, layout, problem, {});
  return gradients;
}

Tensor ada_norm(const Tensor& x, const Tensor& scale, const Tensor& shift, double eps, bool centered) {
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  NormForward problem = {};
  describe_modulated(problem, layout, x, scale, eps, centered);
  layout.add(problem.shift, shift);
  Tensor out = layout.add_output(problem.out, x.scalar_type());
  run_forward(scope, layout, problem);
  return out;
}

Gradients ada_norm_bwd(const Tensor& dout, const Tensor& x, const Tensor& scale, double eps, bool centered,
                       OptionalType shift_dtype) {
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  NormBackward problem = {};
  describe_modulated(problem, layout, x, scale, eps, centered);
  problem.segments = layout.empty() ? 0 : static_cast<uint32_t>(scale.numel() / layout.width());
  layout.add(problem.dout, dout);
  const auto gradient = [&](Rows& rows, ScalarType type) {
    return shift_dtype ? summed_gradient(scope, layout, rows, scale.sizes(), type)
                       : scope.empty({0}, x.scalar_type());
  };
  const Gradients gradients = {layout.add_output(problem.dx, x.scalar_type()),
                               gradient(problem.dweight, scale.scalar_type()),
                               gradient(problem.dshift, shift_dtype.value_or(x.scalar_type()))};
  // With these innermost, the rows that share a scale are adjacent, and segments come in scale's order.
  run_backward(scope, layout, problem, layout.broadcast_dims(scale));
  return gradients;
}

Tensor layer_norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                  OptionalType out_dtype) {
  require(!bias || bias->dim() == 1, "bias must have one dimension");
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  NormForward problem = {};
  describe_layer(problem, layout, x, weight, eps);
  layout.add_if_given(problem.shift, bias);
  Tensor out = layout.add_output(problem.out, out_dtype.value_or(x.scalar_type()));
  run_forward(scope, layout, problem);
  return out;
}

Gradients layer_norm_bwd(const Tensor& dout, const Tensor& x, const OptionalTensor& weight, double eps,
                         bool weight_grad, OptionalType bias_dtype) {
  require(weight || !weight_grad, "weight_grad needs a weight");
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  NormBackward problem = {};
  describe_layer(problem, layout, x, weight, eps);
  problem.segments = 1;
  layout.add(problem.dout, dout);
  const auto unused = [&] { return scope.empty({0}, x.scalar_type()); };
  const auto gradient = [&](Rows& rows, ScalarType type) {
    return summed_gradient(scope, layout, rows, {x.sizes().back()}, type);
  };
  const Tensor dx = layout.add_output(problem.dx, x.scalar_type());
  // The kernel makes the bias's gradient only together with the weight's.
  const Tensor dweight =
      weight_grad || bias_dtype ? gradient(problem.dweight, (weight ? *weight : x).scalar_type()) : unused();
  const Tensor dbias = bias_dtype ? gradient(problem.dshift, *bias_dtype) : unused();
  run_backward(scope, layout, problem, {});
  return {dx, weight_grad ? dweight : unused(), dbias};
}

}  // namespace

void describe_rms(NormProblem& problem, RowLayout& layout, const Tensor& x, const OptionalTensor& weight,
                  double eps, double weight_offset) {
  require(!weight || weight->dim() == 1, "weight must have one dimension");
  layout.add(problem.x, x);
  layout.add_if_given(problem.weight, weight);
  problem.eps = static_cast<float>(eps);
  problem.weight_offset = weight ? static_cast<float>(weight_offset) : 1.0f;
}

Tensor rms_norm(const Tensor& x, const OptionalTensor& weight, double eps, double weight_offset,
                bool round_before_weight, OptionalType out_dtype) {
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  NormForward problem = {};
  describe_rms(problem, layout, x, weight, eps, weight_offset);
  problem.round_before_weight = round_before_weight;
  Tensor out = layout.add_output(problem.out, out_dtype.value_or(x.scalar_type()));
  run_forward(scope, layout, problem);
  return out;
}

FLASH_EXT_CUDA_OPS(m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm));
  m.impl("rms_norm_no_grad", TORCH_BOX(&rms_norm));
  m.impl("add_rms_norm", TORCH_BOX(&add_rms_norm));
  m.impl("rms_norm_bwd", TORCH_BOX(&rms_norm_bwd));
  m.impl("layer_norm", TORCH_BOX(&layer_norm));
  m.impl("layer_norm_bwd", TORCH_BOX(&layer_norm_bwd));
  m.impl("ada_norm", TORCH_BOX(&ada_norm));
  m.impl("ada_norm_bwd", TORCH_BOX(&ada_norm_bwd));
}

}  // namespace flash_ext::bindings
