#include "rope/rope.h"

#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "bindings/cuda/norm.h"
#include "rope/qk_norm_rope.h"

namespace flash_ext::bindings {
namespace {

// Heads that share a table row go to one block, which finds it in L1. From L2 it would cost more than x.
DimSet innermost_dims(const RowLayout& layout, const Tensor& cos) {
  const DimSet dims = layout.broadcast_dims(cos);
  for (size_t dim = dims.size(); dim-- > 0;) {
    if (dims[dim]) return DimSet().set(dim);
  }
  return dims;
}

int checked_pairs(const Tensor& cos, bool full_tables, int channels) {
  require(cos.dim() > 0, "cos must have a dimension");
  const int64_t entries = cos.sizes().back(), rotary_dim = full_tables ? entries : 2 * entries;
  require(rotary_dim % 2 == 0 && rotary_dim <= channels, "the tables must cover whole pairs of x's channels");
  return static_cast<int>(rotary_dim / 2);
}

// Into `destination`, which is contiguous, or else a new tensor.
Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, bool full_tables,
              bool transposed, const OptionalTensor& destination) {
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  Rope problem = {};
  problem.pairs = checked_pairs(cos, full_tables, layout.width());
  problem.interleaved = interleaved;
  problem.full_tables = full_tables;
  problem.transposed = transposed;
  layout.add(problem.x, x);
  layout.add(problem.cos, cos, cos.sizes().back());
  layout.add(problem.sin, sin, cos.sizes().back());
  layout.add_if_given(problem.out, destination);
  Tensor out = destination ? *destination : layout.add_output(problem.out, x.scalar_type());
  if (layout.empty()) return out;

  problem.space = layout.finish(innermost_dims(layout, cos));
  throw_if_error(run_rope(problem, scope.stream()));
  return out;
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, bool full_tables,
            bool transposed) {
  return rotate(x, cos, sin, interleaved, full_tables, transposed, {});
}

std::tuple<Tensor, Tensor> qk_norm_rope(const Tensor& q, const Tensor& k, const OptionalTensor& q_weight,
                                        const OptionalTensor& k_weight, const Tensor& cos, const Tensor& sin,
                                        double eps, double weight_offset, bool round_before_weight,
                                        bool interleaved, bool full_tables, int64_t heads) {
  const DeviceScope scope(q);
  RowLayout q_layout(scope, q), k_layout(scope, k);
  require(q_layout.width() == k_layout.width() && heads > 0 && q_layout.width() % heads == 0,
          "q and k must have one width, of whole heads");
  QkNormRope problem = {};
  problem.head_dim = static_cast<int>(q_layout.width() / heads);
  problem.pairs = checked_pairs(cos, full_tables, problem.head_dim);
  problem.interleaved = interleaved;
  problem.full_tables = full_tables;
  problem.round_before_weight = round_before_weight;

  if (!q_layout.empty() && !k_layout.empty()) {
    const auto describe = [&](RotatedNorm& side, RowLayout& layout, const Tensor& x,
                              const OptionalTensor& weight) {
      describe_rms(side, layout, x, weight, eps, weight_offset);
      layout.add(side.cos, cos, cos.sizes().back());
      layout.add(side.sin, sin, cos.sizes().back());
      Tensor out = layout.add_output(side.out, x.scalar_type());
      side.space = layout.finish(innermost_dims(layout, cos));
      return out;
    };
    const Tensor q_out = describe(problem.sides[0], q_layout, q, q_weight);
    const Tensor k_out = describe(problem.sides[1], k_layout, k, k_weight);
    if (has_kernel(problem)) {
      throw_if_error(run_qk_norm_rope(problem, scope.stream()));
      return {q_out, k_out};
    }
  }

  const auto in_two_steps = [&](const Tensor& x, const OptionalTensor& weight) {
    const Tensor normed = rms_norm(x, weight, eps, weight_offset, round_before_weight, {});
    if (heads == 1) return rope(normed, cos, sin, interleaved, full_tables, false);
    // The result is no view, since autograd would forbid changing that in place.
    using torch::stable::unsqueeze, torch::stable::view;
    std::vector<int64_t> by_head = with_last_size(x.sizes(), heads);
    by_head.push_back(problem.head_dim);
    Tensor out = scope.empty(x.sizes(), x.scalar_type());
    rotate(view(normed, by_head), unsqueeze(cos, cos.dim() - 1), unsqueeze(sin, sin.dim() - 1), interleaved,
           full_tables, false, view(out, by_head));
    return out;
  };
  return {in_two_steps(q, q_weight), in_two_steps(k, k_weight)};
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("rope", TORCH_BOX(&rope));
  m.impl("qk_norm_rope", TORCH_BOX(&qk_norm_rope));
}

}  // namespace flash_ext::bindings
