// The attention ops on CUDA. Python has already explained any mistake; the checks here keep a direct call
// of an op from reaching memory that it does not own.
#include <torch/csrc/stable/ops.h>

#include <array>
#include <tuple>
#include <vector>

#include "attention/passes/passes.h"
#include "attention/registry.h"
#include "bindings/cuda/torch_support.h"

namespace flash_ext::bindings {
namespace {

using namespace attention;

constexpr int64_t kSizeLimit = int64_t{1} << 30;

// Where the heads and the rows are among a tensor's four dimensions.
struct HeadLayout {
  int head_dim;
  int row_dim;

  explicit HeadLayout(bool heads_first) : head_dim(heads_first ? 1 : 2), row_dim(heads_first ? 2 : 1) {}

  std::array<int64_t, 4> shape(int batch, int heads, int rows, int width) const {
    std::array<int64_t, 4> sizes{batch, 0, 0, width};
    sizes[head_dim] = heads;
    sizes[row_dim] = rows;
    return sizes;
  }

  HalfTensor view(const Tensor& tensor) const {
    const Sizes sizes = tensor.sizes();
    const Sizes strides = tensor.strides();
    // torch leaves the stride of a dimension of size 1 arbitrary, and TMA checks it all the same.
    const auto stride = [&](int dim) { return sizes[dim] > 1 ? strides[dim] : sizes[3]; };
    return {static_cast<uint16_t*>(tensor.data_ptr()), stride(0), stride(head_dim), stride(row_dim)};
  }
};

bool has_shape(const Tensor& tensor, Sizes shape) { return tensor.sizes().equals(shape); }

void require_like(const Tensor& tensor, const Tensor& q, ScalarType type, Sizes shape) {
  require(tensor.is_cuda() && tensor.get_device_index() == q.get_device_index(),
          "the tensors of an attention call must be on one GPU");
  require(tensor.scalar_type() == type, "the dtypes of an attention call do not agree");
  require(has_shape(tensor, shape), "the shapes of an attention call do not agree");
}

Problem problem_of(const Tensor& q, const Tensor& k, const Tensor& v, HeadLayout layout, int64_t window_left,
                   int64_t window_right) {
  require(q.is_cuda() && q.dim() == 4 && k.dim() == 4 && v.dim() == 4, "q, k and v must be 4-D CUDA tensors");
  const auto size = [](const Tensor& tensor, int dim) {
    const int64_t value = tensor.size(dim);
    require(value <= kSizeLimit, "attention takes sizes up to 2^30");
    return static_cast<int>(value);
  };
  const Problem problem{
      dtype_of(q),
      size(q, 0),
      size(q, layout.head_dim),
      size(k, layout.head_dim),
      {size(q, 3), size(v, 3)},
      Band::of_window(size(q, layout.row_dim), size(k, layout.row_dim), window_left, window_right)};
  require_like(k, q, q.scalar_type(),
               layout.shape(problem.batch, problem.heads_kv, problem.seqlen_k(), problem.dims.qk));
  require_like(v, q, q.scalar_type(),
               layout.shape(problem.batch, problem.heads_kv, problem.seqlen_k(), problem.dims.v));
  require(problem.heads_q == 0 || (problem.heads_kv > 0 && problem.heads_q % problem.heads_kv == 0),
          "q's heads must be a multiple of k's");
  require(problem.dims.qk > 0 && problem.dims.v > 0 && problem.dims.qk % 8 == 0 && problem.dims.v % 8 == 0,
          "the attention ops take head dims that are multiples of 8");
  const double blocks =
      1.0 * problem.batch * problem.heads_q * ceil_div(max_of(problem.seqlen_q(), problem.seqlen_k()), 64);
  require(blocks < kSizeLimit, "batch * heads * ceil(seq / 64) must be below 2^30");
  return problem;
}

bool has_no_queries(const Problem& problem) {
  return problem.batch == 0 || problem.heads_q == 0 || problem.seqlen_q() == 0;
}

Tensor contiguous_copy(const DeviceScope& device, const Tensor& tensor) {
  Tensor copy = device.empty(tensor.sizes(), tensor.scalar_type());
  torch::stable::copy_(copy, tensor);
  return copy;
}

// The tensor itself when its channels are adjacent and its rows start on 16 bytes, else a copy.
Tensor with_aligned_rows(const DeviceScope& device, const Tensor& tensor) {
  const Sizes sizes = tensor.sizes();
  const Sizes strides = tensor.strides();
  bool aligned = strides[3] == 1 && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0;
  for (int dim = 0; dim < 3; ++dim) aligned &= sizes[dim] == 1 || strides[dim] % 8 == 0;
  return aligned ? tensor : contiguous_copy(device, tensor);
}

Tensor dense(const DeviceScope& device, const Tensor& tensor) {
  const bool usable = tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 8 == 0;
  return usable ? tensor : contiguous_copy(device, tensor);
}

// The options that every attention op takes, in the order of the schemas.
#define OPTION_PARAMETERS                                                                          \
  const OptionalTensor &key_range, const OptionalTensor &mask, const OptionalTensor &bias,         \
      const OptionalTensor &alibi_slopes, const OptionalTensor &sink_logits,                       \
      const OptionalTensor &dropout_seed, double scale, int64_t window_left, int64_t window_right, \
      double softcap, double dropout_p, bool heads_first
#define OPTION_ARGUMENTS                                                                                     \
  key_range, mask, bias, alibi_slopes, sink_logits, dropout_seed, scale, window_left, window_right, softcap, \
      dropout_p, heads_first

struct Options {
  Scale scale;
  int64_t window_left;
  int64_t window_right;
  HeadLayout layout;
};

Options options_of(OPTION_PARAMETERS) {
  require(!key_range && !mask && !bias && !alibi_slopes && !sink_logits && !dropout_seed && softcap == 0 &&
              dropout_p == 0,
          "key_range, mask, bias, alibi_slopes, softcap, sink_logits and dropout have no CUDA kernel");
  require(Scale::of(scale).natural > 0, "the attention ops take a positive scale");
  return {Scale::of(scale), window_left, window_right, HeadLayout(heads_first)};
}

struct ForwardResults {
  Tensor out;
  Tensor lse;
  OptionalTensor row_stats{};
  OptionalTensor out_residual{};
};

ForwardResults forward(const DeviceScope& device, const Tensor& q, const Tensor& k, const Tensor& v,
                       const Options& options, bool keep_stats, bool keep_residual) {
  const HeadLayout layout = options.layout;
  const Problem problem = problem_of(q, k, v, layout, options.window_left, options.window_right);
  KernelId kernel{};
  ForwardLauncher launcher = nullptr;
  throw_if_error(choose_kernel(problem, device.info(), kernel));
  throw_if_error(find_launcher(kernel, launcher));

  const auto out_shape = layout.shape(problem.batch, problem.heads_q, problem.seqlen_q(), problem.dims.v);
  ForwardResults results{
      device.empty(out_shape, q.scalar_type()),
      device.empty({problem.batch, problem.heads_q, problem.seqlen_q()}, ScalarType::Float)};
  ForwardParams params{};
  params.problem = problem;
  params.scale = options.scale;
  params.out = layout.view(results.out);
  params.lse = static_cast<float*>(results.lse.data_ptr());
  if (keep_stats) {
    results.row_stats =
        device.empty({problem.batch, problem.heads_q, problem.seqlen_q(), 2}, ScalarType::Float);
    params.row_stats = static_cast<RowStats*>(results.row_stats->data_ptr());
  }
  if (keep_residual) {
    results.out_residual = device.empty(out_shape, q.scalar_type());
    params.out_residual = layout.view(*results.out_residual);
  }
  if (has_no_queries(problem)) return results;
  if (problem.seqlen_k() == 0) {
    throw_if_error(fill_empty_rows(params, device.stream()));
    return results;
  }

  const Tensor inputs[] = {with_aligned_rows(device, q), with_aligned_rows(device, k),
                           with_aligned_rows(device, v)};
  params.q = layout.view(inputs[0]);
  params.k = layout.view(inputs[1]);
  params.v = layout.view(inputs[2]);
  const LaunchPlan plan = plan_forward(problem, device.info(), kernel);
  OptionalTensor counter;  // Each call has its own, which makes it safe across streams and in graphs.
  if (plan.order.draws_tickets) {
    counter = device.empty({1}, ScalarType::Int);
    params.ticket_counter = static_cast<int*>(counter->data_ptr());
  }
  throw_if_error(launcher(params, plan, device.stream()));
  return results;
}

std::tuple<Tensor, Tensor> attn_fwd(const Tensor& q, const Tensor& k, const Tensor& v, OPTION_PARAMETERS) {
  ForwardResults results = forward(DeviceScope(q), q, k, v, options_of(OPTION_ARGUMENTS), false, false);
  return {std::move(results.out), std::move(results.lse)};
}

// Backward is always deterministic, so that flag changes nothing here.
std::tuple<Tensor, Tensor, Tensor, Tensor> attn_fwd_train(const Tensor& q, const Tensor& k, const Tensor& v,
                                                          OPTION_PARAMETERS, bool, bool precise_grad) {
  const DeviceScope device(q);
  const ForwardResults results = forward(device, q, k, v, options_of(OPTION_ARGUMENTS), true, precise_grad);
  return {results.out, results.lse, *results.row_stats,
          precise_grad ? *results.out_residual : device.empty({0}, q.scalar_type())};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> attn_bwd(const Tensor& dout, const OptionalTensor& dlse,
                                                            const Tensor& q, const Tensor& k, const Tensor& v,
                                                            const Tensor& out, const Tensor& row_stats,
                                                            const OptionalTensor& out_residual,
                                                            OPTION_PARAMETERS, bool, bool) {
  const DeviceScope device(q);
  const Options options = options_of(OPTION_ARGUMENTS);
  const HeadLayout layout = options.layout;
  const Problem problem = problem_of(q, k, v, layout, options.window_left, options.window_right);
  const ScalarType type = q.scalar_type();
  const auto out_shape = layout.shape(problem.batch, problem.heads_q, problem.seqlen_q(), problem.dims.v);
  require_like(out, q, type, out_shape);
  require_like(dout, q, type, out_shape);
  require_like(row_stats, q, ScalarType::Float, {problem.batch, problem.heads_q, problem.seqlen_q(), 2});
  if (out_residual) require_like(*out_residual, q, type, out_shape);
  if (dlse) require_like(*dlse, q, ScalarType::Float, {problem.batch, problem.heads_q, problem.seqlen_q()});
  KernelId kernel{};
  BackwardLauncher launcher = nullptr;
  throw_if_error(choose_kernel(problem, device.info(), kernel));
  throw_if_error(find_launcher(kernel, launcher));

  Tensor dq = device.empty(q.sizes(), type);
  Tensor dk = device.empty(k.sizes(), type);
  Tensor dv = device.empty(v.sizes(), type);
  const std::tuple results{dq, dk, dv, device.empty({0}, type), device.empty({0}, type)};
  if (has_no_queries(problem) || problem.seqlen_k() == 0) {
    for (Tensor* gradient : {&dq, &dk, &dv}) torch::stable::zero_(*gradient);
    return results;
  }

  std::vector<Tensor> kept;  // Copies must outlive the launches.
  kept.reserve(8);
  const auto rows_of = [&](const Tensor& tensor) {
    return layout.view(kept.emplace_back(with_aligned_rows(device, tensor)));
  };
  const auto data_of = [&](const Tensor& tensor) {
    return kept.emplace_back(dense(device, tensor)).data_ptr();
  };
  const BackwardPlan plan = plan_backward(problem, device.info(), kernel);
  const Tensor workspace = device.empty({plan.workspace.bytes}, ScalarType::Byte);
  const BackwardParams params{problem,
                              options.scale,
                              rows_of(q),
                              rows_of(k),
                              rows_of(v),
                              rows_of(out),
                              rows_of(dout),
                              out_residual ? rows_of(*out_residual) : HalfTensor{},
                              static_cast<const RowStats*>(data_of(row_stats)),
                              dlse ? static_cast<const float*>(data_of(*dlse)) : nullptr,
                              layout.view(dq),
                              layout.view(dk),
                              layout.view(dv),
                              static_cast<char*>(workspace.data_ptr())};
  throw_if_error(launcher(params, plan, device.stream()));
  return results;
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("attn_fwd", TORCH_BOX(&attn_fwd));
  m.impl("attn_fwd_train", TORCH_BOX(&attn_fwd_train));
  m.impl("attn_bwd", TORCH_BOX(&attn_bwd));
}

}  // namespace flash_ext::bindings
