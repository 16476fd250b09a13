#include "glu/glu.h"

#include <tuple>

#include "bindings/cuda/row_layout.h"

namespace flash_ext::bindings {
namespace {

void describe(GluProblem& problem, RowLayout& layout, const Tensor& gate, const Tensor& up,
              int64_t activation) {
  require(activation >= 0 && activation <= static_cast<int>(Activation::kGeluTanh), "unknown activation");
  problem.activation = static_cast<Activation>(activation);
  layout.add(problem.gate, gate);
  layout.add(problem.up, up);
}

template <class Problem>
void run(const DeviceScope& scope, RowLayout& layout, Problem& problem) {
  if (layout.empty()) return;
  problem.space = layout.finish_elementwise();
  throw_if_error(run_glu(problem, scope.stream()));
}

Tensor glu(const Tensor& gate, const Tensor& up, int64_t activation) {
  const DeviceScope scope(gate);
  RowLayout layout(scope, gate);
  GluForward problem = {};
  describe(problem, layout, gate, up, activation);
  Tensor out = layout.add_output(problem.out, gate.scalar_type());
  run(scope, layout, problem);
  return out;
}

template <bool kOutReplacesDout>
std::tuple<Tensor, Tensor> glu_bwd(const Tensor& dout, const Tensor& gate, const Tensor& up,
                                   int64_t activation) {
  if constexpr (kOutReplacesDout) {  // Other layouts may reach the kernel as a copy, or broadcast.
    require(gate.dim() == 2 && dout.dim() == 2 && dout.is_contiguous() && dout.numel() == gate.numel(),
            "dout must be a contiguous matrix of gate's shape");
  }
  const DeviceScope scope(gate);
  RowLayout layout(scope, gate);
  GluBackward problem = {};
  describe(problem, layout, gate, up, activation);
  problem.out_replaces_dout = kOutReplacesDout;
  layout.add(problem.dout, dout);
  const Tensor dgate = layout.add_output(problem.dgate, gate.scalar_type());
  const Tensor dup = layout.add_output(problem.dup, up.scalar_type());
  run(scope, layout, problem);
  return {dgate, dup};
}

Tensor add_gated(const Tensor& x, const Tensor& branch, const Tensor& gate) {
  const DeviceScope scope(x);
  RowLayout layout(scope, x);
  GatedSum problem = {};
  layout.add(problem.x, x);
  layout.add(problem.branch, branch);
  layout.add(problem.gate, gate);
  Tensor out = layout.add_output(problem.out, x.scalar_type());
  if (layout.empty()) return out;
  problem.space = layout.finish();
  throw_if_error(run_gated_sum(problem, scope.stream()));
  return out;
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("glu", TORCH_BOX(&glu));
  m.impl("glu_bwd", TORCH_BOX(&glu_bwd<false>));
  m.impl("glu_bwd_and_out", TORCH_BOX(&glu_bwd<true>));
  m.impl("add_gated", TORCH_BOX(&add_gated));
}

}  // namespace flash_ext::bindings
