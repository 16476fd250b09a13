#include "bindings/cuda/attention_call.h"

#include <torch/csrc/stable/ops.h>

#include <cfloat>

namespace flash_ext::bindings {

using namespace attention;

namespace {

float lowest_of(DType dtype) {
  return dtype == DType::kFloat16 ? -65504.f : dtype == DType::kBFloat16 ? -0x1.fep127f : -FLT_MAX;
}

bool is_aligned(const Tensor& tensor, int bytes) {
  return reinterpret_cast<uintptr_t>(tensor.data_ptr()) % bytes == 0;
}

}  // namespace

AttentionCall::AttentionCall(const Tensor& q, const Tensor& k, const Tensor& v, Offsets offsets,
                             const AttentionOptions& options)
    : device(q),
      gpu_(q.get_device_index()),
      head_dim_(options.heads_first ? 1 : 2),
      row_dim_(options.heads_first ? 2 : 1) {
  read_sizes(q, k, v, options);
  if (offsets.of_queries != nullptr) read_offsets(offsets, options);
  throw_if_error(choose_kernel(params.problem, device.info(), kernel));
  if (has_no_queries()) return;

  params.q = rows_of(q);
  // Without keys nothing is read, but TMA wants an address all the same.
  params.k = params.problem.seqlen_k() > 0 ? rows_of(k) : params.q;
  params.v = params.problem.seqlen_k() > 0 ? rows_of(v) : params.q;
  read_options(options);
  if (params.problem.seqlen_k() > 0) read_score_options(options);
  params.set_scale(options.scale, params.problem.tier == Tier::kGeneral ? options.softcap : 0);
  require(params.gradient_scale > 0 && params.scale.natural > 0, "the attention ops take a positive scale");
}

void AttentionCall::read_sizes(const Tensor& q, const Tensor& k, const Tensor& v,
                               const AttentionOptions& options) {
  require(q.dim() == 4 && k.dim() == 4 && v.dim() == 4, "q, k and v must be 4-D");
  const auto size = [](const Tensor& tensor, int dim) {
    const int64_t value = tensor.size(dim);
    require(value <= kMaxLength, "attention takes sizes up to 2^30");
    return static_cast<int>(value);
  };
  const Problem& problem = params.problem = {
      dtype_of(q),
      size(q, 0),
      size(q, head_dim_),
      size(k, head_dim_),
      {size(q, 3), size(v, 3)},
      Band::of_window(size(q, row_dim_), size(k, row_dim_), options.window_left, options.window_right)};
  require_tensor(k, q.scalar_type(), shape(problem.heads_kv, problem.seqlen_k(), problem.dims.qk));
  require_tensor(v, q.scalar_type(), shape(problem.heads_kv, problem.seqlen_k(), problem.dims.v));
  require(problem.heads_q == 0 || (problem.heads_kv > 0 && problem.heads_q % problem.heads_kv == 0),
          "q's heads must be a multiple of k's");
  require(problem.dims.qk > 0 && problem.dims.v > 0 && problem.dims.qk % 8 == 0 && problem.dims.v % 8 == 0,
          "the attention ops take head dims that are multiples of 8");
  const double blocks =
      1.0 * problem.batch * problem.heads_q * ceil_div(max_of(problem.seqlen_q(), problem.seqlen_k()), 64);
  require(blocks < kMaxLength, "batch * heads * ceil(seq / 64) must be below 2^30");
}

void AttentionCall::read_offsets(Offsets offsets, const AttentionOptions& options) {
  Problem& problem = params.problem;
  const int64_t count = offsets.of_queries->numel();
  require(problem.batch == 1 && count > 0 && !options.mask && !options.bias,
          "packed sequences are a batch of one, with at least one offset and no mask or bias");
  require_tensor(*offsets.of_queries, ScalarType::Int, {count});
  require_tensor(*offsets.of_keys, ScalarType::Int, {count});
  const int64_t padded_tokens =
      max_of(problem.seqlen_q(), problem.seqlen_k()) + kQueryAlignment * (count + 32);
  require(padded_tokens <= kMaxLength && padded_tokens / kQueryAlignment * problem.heads_q < kMaxLength,
          "tokens + 16 * sequences must be below 2^30, and that times heads below 2^34");
  problem.packed = true;
  problem.sequences = static_cast<int>(count - 1);
  params.options.packing = {static_cast<const int*>(dense_data_of(*offsets.of_queries)),
                            static_cast<const int*>(dense_data_of(*offsets.of_keys)), options.window_left,
                            options.window_right};
}

void AttentionCall::read_options(const AttentionOptions& options) {
  Problem& problem = params.problem;
  if (const OptionalTensor& ranges = options.key_range) {
    const bool shared = ranges->dim() == 3 && ranges->size(0) == 1;
    require_tensor(*ranges, ScalarType::Int, {shared ? 1 : problem.batch, problem.seqlen_q(), 2});
    problem.has_key_range = true;
    params.options.key_ranges = {static_cast<const Range*>(dense_data_of(*ranges)), problem.packed ? 1
                                                                                    : shared
                                                                                        ? 0
                                                                                        : problem.seqlen_q()};
  }
  if (const OptionalTensor& sinks = options.sink_logits) {
    require_tensor(*sinks, sinks->scalar_type(), {problem.heads_q});
    problem.has_sinks = true;
    params.options.sinks = {dense_data_of(*sinks), dtype_of(*sinks)};
  }
}

void AttentionCall::read_score_options(const AttentionOptions& options) {
  Problem& problem = params.problem;
  Options& result = params.options;
  if (options.mask) {
    require(options.mask->scalar_type() == ScalarType::Bool, "mask must be bool");
    const ScoreTensor& mask = result.mask = entries_of(*options.mask);
    problem.has_mask = true;
    problem.mask_axes = {mask.batch_stride != 0, mask.head_stride != 0, mask.query_stride != 0,
                         mask.key_stride != 0};
  }
  if (options.bias) {
    const DType dtype = dtype_of(*options.bias);
    result.bias = {entries_of(*options.bias), dtype, lowest_of(dtype)};
  }
  if (const OptionalTensor& slopes = options.alibi_slopes) {
    const bool shared = slopes->dim() == 1;
    const int64_t sizes[] = {problem.sequences, problem.heads_q};
    require_tensor(*slopes, ScalarType::Float, Sizes(sizes).slice(shared));
    result.slopes = {static_cast<const float*>(dense_data_of(*slopes)), shared ? 0 : problem.heads_q};
  }
  require(options.dropout_p >= 0 && options.dropout_p <= 1 && options.softcap >= 0,
          "dropout_p or softcap is out of range");
  if (options.dropout_p > 0) {
    const OptionalTensor& seed = options.dropout_seed;
    require(seed && seed->numel() == 1, "dropout needs a seed of one element");
    require_tensor(*seed, ScalarType::Long, seed->sizes());
    result.dropout = Dropout::of(static_cast<const uint64_t*>(seed->data_ptr()), options.dropout_p);
  }
  const bool general =
      options.mask || options.bias || options.alibi_slopes || options.softcap > 0 || options.dropout_p > 0;
  problem.tier = general ? Tier::kGeneral : Tier::kPlain;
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

void AttentionCall::require_tensor(const Tensor& tensor, ScalarType type, Sizes shape) const {
  require(tensor.is_cuda() && tensor.get_device_index() == gpu_,
          "the tensors of an attention call must be on one GPU");
  require(tensor.scalar_type() == type, "the dtypes of an attention call do not agree");
  require(tensor.sizes().equals(shape), "the shapes of an attention call do not agree");
}

const Tensor& AttentionCall::keep_copy(const Tensor& tensor) {
  Tensor& copy = kept_.emplace_back(device.empty(tensor.sizes(), tensor.scalar_type()));
  torch::stable::copy_(copy, tensor);
  return copy;
}

HalfTensor AttentionCall::rows_of(const Tensor& tensor) {
  const Sizes sizes = tensor.sizes(), strides = tensor.strides();
  // torch leaves the stride of a dimension of size 1 arbitrary, and TMA checks it all the same.
  const auto stride = [&](int dim) { return sizes[dim] > 1 ? strides[dim] : sizes[3]; };
  const bool usable =
      strides[3] == 1 && is_aligned(tensor, 16) && (stride(0) | stride(1) | stride(2)) % 8 == 0;
  if (!usable && tensor.numel() > 0) return rows_of(keep_copy(tensor));
  return {static_cast<uint16_t*>(tensor.data_ptr()), stride(params.problem.packed ? row_dim_ : 0),
          stride(head_dim_), stride(row_dim_)};
}

void* AttentionCall::dense_data_of(const Tensor& tensor) {
  return (tensor.is_contiguous() && is_aligned(tensor, 8) ? tensor : keep_copy(tensor)).data_ptr();
}

ScoreTensor AttentionCall::entries_of(const Tensor& tensor) const {
  const Problem& problem = params.problem;
  require(tensor.dim() == 4, "mask and bias must be 4-D");
  int64_t sizes[] = {problem.batch, problem.heads_q, problem.seqlen_q(), problem.seqlen_k()}, strides[4];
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

}  // namespace flash_ext::bindings
