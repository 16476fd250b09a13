#include "bindings/cuda/attention_call.h"

#include <torch/csrc/stable/ops.h>

#include "attention/run.h"
#include "bindings/cuda/wrong_index.h"

namespace flash_ext::bindings {

using namespace attention;

namespace {

bool is_aligned(const Tensor& tensor, int bytes) {
  return reinterpret_cast<uintptr_t>(tensor.data_ptr()) % bytes == 0;
}

KeySizes sizes_of(const Tensor& k, const Tensor& v, bool heads_first) {
  require(k.dim() == 4 && v.dim() == 4, "k and v must be 4-D");
  return {k.size(heads_first ? 1 : 2), k.size(heads_first ? 2 : 1), v.size(3)};
}

}  // namespace

void require_attention_tensor(const Tensor& tensor, int gpu, ScalarType type, Sizes shape) {
  require(tensor.is_cuda() && tensor.get_device_index() == gpu,
          "the tensors of an attention call must be on one GPU");
  require(tensor.scalar_type() == type, "the dtypes of an attention call do not agree");
  require(tensor.sizes().equals(shape), "the shapes of an attention call do not agree");
}

AttentionCall::AttentionCall(const Tensor& q, KeySizes keys, Offsets offsets, const AttentionOptions& options,
                             bool follows_append)
    : device(q, follows_append),
      gpu_(q.get_device_index()),
      head_dim_(options.heads_first ? 1 : 2),
      row_dim_(options.heads_first ? 2 : 1) {
  read_sizes(q, keys, options);
  if (offsets.of_queries != nullptr) read_offsets(offsets, options);
  params.problem.int4_cache = keys.int4_cache;
  params.problem.values_in_keys = keys.values_in_keys;
  throw_if_error(choose_kernel(params.problem, device.info(), kernel));
  if (has_no_queries()) return;

  params.q = rows_of(q);
  read_options(options);
}

AttentionCall::AttentionCall(const Tensor& q, const Tensor& k, const Tensor& v, Offsets offsets,
                             const AttentionOptions& options)
    : AttentionCall(q, sizes_of(k, v, options.heads_first), offsets, options) {
  const Problem& problem = params.problem;
  require_tensor(k, q.scalar_type(), shape(problem.heads_kv, problem.seqlen_k(), problem.dims.qk));
  require_tensor(v, q.scalar_type(), shape(problem.heads_kv, problem.seqlen_k(), problem.dims.v));
  const double blocks =
      1.0 * problem.batch * problem.heads_q * ceil_div(max_of(problem.seqlen_q(), problem.seqlen_k()), 64);
  require(blocks < kMaxLength, "batch * heads * ceil(seq / 64) must be below 2^30");
  if (has_no_queries()) return;

  // Without keys nothing is read, but TMA wants an address all the same.
  params.k = problem.seqlen_k() > 0 ? rows_of(k) : params.q;
  params.v = problem.seqlen_k() > 0 ? rows_of(v) : params.q;
}

void AttentionCall::read_sizes(const Tensor& q, KeySizes keys, const AttentionOptions& options) {
  require(q.dim() == 4, "q must be 4-D");
  const Problem& problem = params.problem = {dtype_of(q),
                                             as_size(q.size(0)),
                                             as_size(q.size(head_dim_)),
                                             as_size(keys.heads),
                                             {as_size(q.size(3)), as_size(keys.value_width)},
                                             Band::of_window(as_size(q.size(row_dim_)), as_size(keys.length),
                                                             options.window_left, options.window_right)};
  require(problem.heads_q == 0 || (problem.heads_kv > 0 && problem.heads_q % problem.heads_kv == 0),
          "q's heads must be a multiple of k's");
  require(problem.dims.qk > 0 && problem.dims.v > 0 && problem.dims.qk % 8 == 0 && problem.dims.v % 8 == 0,
          "the attention ops take head dims that are multiples of 8");
}

void AttentionCall::read_offsets(Offsets offsets, const AttentionOptions& options) {
  Problem& problem = params.problem;
  const int64_t count = offsets.of_queries->numel();
  require(problem.batch == 1 && count > 0 && !options.mask && !options.block_mask && !options.bias,
          "packed sequences are a batch of one, with at least one offset and no mask or bias");
  require_tensor(*offsets.of_queries, ScalarType::Int, {count});
  if (offsets.of_keys != nullptr) require_tensor(*offsets.of_keys, ScalarType::Int, {count});
  const int64_t padded_tokens =
      max_of(problem.seqlen_q(), offsets.of_keys != nullptr ? problem.seqlen_k() : 0) +
      kQueryAlignment * (count + 32);
  require(padded_tokens <= kMaxLength && padded_tokens / kQueryAlignment * problem.heads_q < kMaxLength,
          "tokens + 16 * (sequences + 33) must be at most 2^30, and that times heads below 2^34");
  problem.packed = true;
  problem.sequences = static_cast<int>(count - 1);
  const auto data_of = [&](const Tensor* tensor) {
    return tensor != nullptr ? static_cast<const int*>(dense_data_of(*tensor)) : nullptr;
  };
  params.options.packing = {data_of(offsets.of_queries), data_of(offsets.of_keys),
                            index_reporter(Caller::kVarlen)};
}

bool AttentionCall::has_no_queries() const {
  const Problem& problem = params.problem;
  return problem.batch == 0 || problem.heads_q == 0 || problem.seqlen_q() == 0;
}

std::array<int64_t, 4> AttentionCall::shape(int heads, int rows, int width) const {
  std::array<int64_t, 4> sizes{params.problem.batch, 0, 0, width};
  sizes[head_dim_] = heads;
  sizes[row_dim_] = rows;
  return sizes;
}

std::array<int64_t, 4> AttentionCall::out_shape() const {
  return shape(params.problem.heads_q, params.problem.seqlen_q(), params.problem.dims.v);
}

std::array<int64_t, 3> AttentionCall::lse_shape() const {
  return {params.problem.batch, params.problem.heads_q, params.problem.seqlen_q()};
}

std::array<int64_t, 5> AttentionCall::residual_shape() const {
  const Problem& problem = params.problem;
  return {problem.batch, problem.heads_q, residual_groups(problem), problem.seqlen_q(), kResidualGroup};
}

const Tensor& AttentionCall::keep_copy(const Tensor& tensor) {
  Tensor& copy = kept_.emplace_back(device.empty(tensor.sizes(), tensor.scalar_type()));
  torch::stable::copy_(copy, tensor);
  return copy;
}

HalfTensor AttentionCall::rows_of(const Tensor& tensor) {
  HalfTensor rows = pages_of(tensor);
  if (params.problem.packed) rows.batch_stride = rows.row_stride;
  return rows;
}

HalfTensor AttentionCall::pages_of(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  // torch leaves the stride of a dimension of size 1 arbitrary, and TMA checks it all the same.
  const auto stride = [&](int dim) { return sizes[dim] > 1 ? strides[dim] : sizes[3]; };
  const bool usable = (strides[3] == 1 || sizes[3] == 1) && is_aligned(tensor, 16) &&
                      (stride(0) | stride(1) | stride(2)) % 8 == 0;
  if (!usable && tensor.numel() > 0) return pages_of(keep_copy(tensor));
  return {static_cast<uint16_t*>(tensor.data_ptr()), stride(0), stride(head_dim_), stride(row_dim_)};
}

void* AttentionCall::dense_data_of(const Tensor& tensor) {
  return (tensor.is_contiguous() && is_aligned(tensor, 8) ? tensor : keep_copy(tensor)).data_ptr();
}

ScoreTensor AttentionCall::entries_of(const Tensor& tensor, int block_size) const {
  const Problem& problem = params.problem;
  require(tensor.dim() == 4, "mask and bias must be 4-D");
  int64_t sizes[] = {problem.batch, problem.heads_q, ceil_div(problem.seqlen_q(), block_size),
                     ceil_div(problem.seqlen_k(), block_size)},
          strides[4];
  for (int dim = 0; dim < 4; ++dim) {
    if (tensor.size(dim) == 1) sizes[dim] = 1;
    strides[dim] = sizes[dim] == 1 ? 0 : tensor.stride(dim);
  }
  require_tensor(tensor, tensor.scalar_type(), sizes);
  const bool in_pairs = strides[3] == 1 && (strides[0] | strides[1] | strides[2]) % 2 == 0 &&
                        is_aligned(tensor, 2 * static_cast<int>(tensor.element_size()));
  return {tensor.data_ptr(), strides[0], strides[1], strides[2], strides[3], in_pairs};
}

// Each call has its own, which makes it safe across streams and in graphs.
char* AttentionCall::allocate(const Workspace& workspace) {
  if (workspace.bytes == 0) return nullptr;
  return static_cast<char*>(kept_.emplace_back(device.empty({workspace.bytes}, ScalarType::Byte)).data_ptr());
}

ForwardResults AttentionCall::forward(ScalarType type, bool for_backward, ForwardParams full) {
  Launchers launchers;
  throw_if_error(find_launcher(kernel, launchers.forward));
  const auto [batch, heads, queries] = lse_shape();
  ForwardResults results{device.empty(out_shape(), type), device.empty(lse_shape(), ScalarType::Float)};
  if (for_backward) {
    results.row_stats = device.empty({batch, heads, queries, 2}, ScalarType::Float);
    results.out_residual = device.empty(residual_shape(), ScalarType::Byte);
  }
  if (has_no_queries()) return results;

  static_cast<Params&>(full) = params;
  full.out = rows_of(results.out);
  full.lse = static_cast<float*>(results.lse.data_ptr());
  if (for_backward) {
    full.problem.may_decode = false;  // Its products add in another order than backward's, which must match.
    full.problem.eight_bits = EightBits::kNever;
    full.row_stats = static_cast<RowStats*>(results.row_stats->data_ptr());
    full.out_residual = static_cast<uint8_t*>(results.out_residual->data_ptr());
  }
  const ForwardPlan plan = plan_forward(full.problem, device.info(), kernel);
  if (plan.decode.ctas > 0) throw_if_error(find_launcher(kernel, launchers.decode));
  if (plan.short_launch.ctas > 0) throw_if_error(find_launcher(kernel, launchers.of_short));
  if (plan.eight_bits.exists()) throw_if_error(find_launcher(eight_bit_kernel(kernel), launchers.eight_bits));
  full.workspace = allocate(plan.workspace);
  throw_if_error(run_forward(full, plan, launchers, device.stream()));
  return results;
}

}  // namespace flash_ext::bindings
