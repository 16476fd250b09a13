#include "rope/rope.h"

#include "bindings/cuda/row_layout.h"

namespace flash_ext::bindings {
namespace {

DimSet last_of(DimSet dims) {
  for (size_t dim = dims.size(); dim-- > 0;) {
    if (dims[dim]) return DimSet().set(dim);
  }
  return dims;
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, bool full_tables,
            bool transposed) {
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  require(cos.dim() > 0, "cos must have a dimension");
  const int64_t entries = cos.sizes().back(), rotary_dim = full_tables ? entries : 2 * entries;
  require(rotary_dim % 2 == 0 && rotary_dim <= layout.width(),
          "the tables must cover whole pairs of x's channels");

  Rope problem = {};
  problem.pairs = static_cast<int>(rotary_dim / 2);
  problem.interleaved = interleaved;
  problem.full_tables = full_tables;
  problem.transposed = transposed;
  layout.add(problem.x, x);
  layout.add(problem.cos, cos, entries);
  layout.add(problem.sin, sin, entries);
  Tensor out = layout.add_output(problem.out, x.scalar_type());
  if (layout.empty()) return out;

  // Heads that share a table row go to one block, which finds it in L1. From L2 it would cost more than x.
  problem.space = layout.finish(last_of(layout.broadcast_dims(cos)));
  throw_if_error(run_rope(problem, scope.stream()));
  return out;
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) { m.impl("rope", TORCH_BOX(&rope)); }

}  // namespace flash_ext::bindings
