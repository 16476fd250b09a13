// The attention ops on CUDA.
#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "attention/run.h"
#include "bindings/cuda/attention_call.h"

namespace flash_ext::bindings {
namespace {

using namespace attention;

struct Incoming {
  const Tensor& dout;
  const OptionalTensor& dlse;
  const Tensor &out, &row_stats;
  const Tensor& out_residual;
};

using FiveTensors = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

FiveTensors backward(const Incoming& in, const Tensor& q, const Tensor& k, const Tensor& v, Offsets offsets,
                     const AttentionOptions& options, bool deterministic, bool precise_grad, bool bias_grad) {
  AttentionCall call(q, k, v, offsets, options);
  const DeviceScope& device = call.device;
  const ScalarType type = q.scalar_type();
  const auto [batch, heads, queries] = call.lse_shape();
  call.require_tensor(in.out, type, call.out_shape());
  call.require_tensor(in.dout, type, call.out_shape());
  call.require_tensor(in.row_stats, ScalarType::Float, {batch, heads, queries, 2});
  call.require_tensor(in.out_residual, ScalarType::Byte, call.residual_shape());
  if (in.dlse) call.require_tensor(*in.dlse, ScalarType::Float, call.lse_shape());
  Launchers launchers;
  throw_if_error(find_launcher(call.kernel, launchers.backward));

  const auto like = [&](const Tensor& tensor) { return device.empty(tensor.sizes(), tensor.scalar_type()); };
  bias_grad &= options.bias.has_value();
  FiveTensors results{like(q), like(k), like(v), bias_grad ? like(*options.bias) : device.empty({0}, type),
                      options.sink_logits ? like(*options.sink_logits) : device.empty({0}, type)};
  auto& [dq, dk, dv, dbias, dsinks] = results;
  if (call.has_no_queries()) {
    for (Tensor* gradient : {&dk, &dv, &dbias, &dsinks}) torch::stable::zero_(*gradient);
    return results;
  }

  BackwardParams params{call.params, call.rows_of(in.dout), call.rows_of(dq), call.rows_of(dk),
                        call.rows_of(dv)};
  params.problem.deterministic = deterministic;
  params.problem.summed_deltas = precise_grad ? SummedDeltas::kAlways : SummedDeltas::kWhereSensitive;
  params.options.packing.reporter = {};  // Forward has reported on the offsets.
  params.out = call.rows_of(in.out);
  params.row_stats = static_cast<RowStats*>(call.dense_data_of(in.row_stats));
  params.out_residual = static_cast<uint8_t*>(call.dense_data_of(in.out_residual));
  if (in.dlse) params.dlse = static_cast<const float*>(call.dense_data_of(*in.dlse));
  if (options.sink_logits) params.dsinks = dsinks.data_ptr();
  if (bias_grad && params.problem.seqlen_k() == 0) {
    torch::stable::zero_(dbias);
  } else if (bias_grad) {
    params.dbias = call.entries_of(dbias);
    params.problem.bias.is_trained = true;
  }
  const BackwardPlan plan = plan_backward(params.problem, device.info(), call.kernel);
  if (plan.short_launch.ctas > 0) throw_if_error(find_launcher(call.kernel, launchers.of_short));
  params.workspace = call.allocate(plan.workspace);
  throw_if_error(run_backward(params, plan, launchers, device.stream()));
  return results;
}

// Packed is `const Tensor&` twice for the ops of packed sequences, and else nothing.
template <class... Packed>
struct Ops {
  static std::tuple<Tensor, Tensor> infer(const Tensor& q, const Tensor& k, const Tensor& v,
                                          Packed... offsets AND_OPTION_PARAMETERS) {
    ForwardResults results = AttentionCall(q, k, v, {&offsets...}, OPTIONS).forward(q.scalar_type(), false);
    return {std::move(results.out), std::move(results.lse)};
  }

  // Both flags are for backward.
  static std::tuple<Tensor, Tensor, Tensor, Tensor> train(const Tensor& q, const Tensor& k, const Tensor& v,
                                                          Packed... offsets AND_OPTION_PARAMETERS,
                                                          bool deterministic, bool) {
    AttentionCall call(q, k, v, {&offsets...}, OPTIONS);
    call.params.problem.deterministic = deterministic;
    const ForwardResults results = call.forward(q.scalar_type(), true);
    return {results.out, results.lse, *results.row_stats, *results.out_residual};
  }

  static FiveTensors gradients(const Tensor& dout, const OptionalTensor& dlse, const Tensor& q,
                               const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& row_stats,
                               const Tensor& out_residual, Packed... offsets AND_OPTION_PARAMETERS,
                               bool deterministic, bool precise_grad, bool bias_grad) {
    return backward({dout, dlse, out, row_stats, out_residual}, q, k, v, {&offsets...}, OPTIONS,
                    deterministic, precise_grad, bias_grad);
  }
};

using DenseOps = Ops<>;
using PackedOps = Ops<const Tensor&, const Tensor&>;

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("attn_fwd", TORCH_BOX(&DenseOps::infer));
  m.impl("attn_fwd_train", TORCH_BOX(&DenseOps::train));
  m.impl("attn_bwd", TORCH_BOX(&DenseOps::gradients));
  m.impl("attn_varlen_fwd", TORCH_BOX(&PackedOps::infer));
  m.impl("attn_varlen_fwd_train", TORCH_BOX(&PackedOps::train));
  m.impl("attn_varlen_bwd", TORCH_BOX(&PackedOps::gradients));
}

}  // namespace flash_ext::bindings
