// How an AttentionCall reads its options.
#include <cfloat>

#include "bindings/cuda/attention_call.h"

namespace flash_ext::bindings {

using namespace attention;

namespace {

float lowest_of(DType dtype) {
  return dtype == DType::kFloat16 ? -65504.f : dtype == DType::kBFloat16 ? -0x1.fep127f : -FLT_MAX;
}

}  // namespace

void AttentionCall::read_options(const AttentionOptions& options) {
  Problem& problem = params.problem;
  if (const OptionalTensor& ranges = options.key_range) {
    const bool shared = ranges->dim() == 3 && ranges->size(0) == 1;
    require_tensor(*ranges, ScalarType::Int, {shared ? 1 : problem.batch, problem.seqlen_q(), 2});
    problem.has_key_range = true;
    const int batch_stride = problem.packed ? 1 : shared ? 0 : problem.seqlen_q();
    params.options.key_ranges = {static_cast<const Range*>(dense_data_of(*ranges)), batch_stride};
  }
  if (const OptionalTensor& sinks = options.sink_logits) {
    require_tensor(*sinks, sinks->scalar_type(), {problem.heads_q});
    problem.has_sinks = true;
    params.options.sinks = {dense_data_of(*sinks), dtype_of(*sinks)};
  }
  require(options.eight_bits >= 0 && options.eight_bits <= static_cast<int>(EightBits::kWherePossible),
          "eight_bits is out of range");
  problem.eight_bits = static_cast<EightBits>(options.eight_bits);
  params.options.window = Window::of(options.window_left, options.window_right);
  if (problem.seqlen_k() > 0) read_score_options(options);
  params.set_scale(options.scale, problem.tier == Tier::kGeneral ? options.softcap : 0);
  require(params.gradient_scale > 0 && params.scale.natural > 0, "the attention ops take a positive scale");
}

void AttentionCall::read_block_mask(const AttentionOptions& options) {
  Problem& problem = params.problem;
  require(options.block_size == 64 || options.block_size == 128, "block_size must be 64 or 128");
  const int size = static_cast<int>(options.block_size);
  const OptionalTensor& partial = options.partial_blocks;
  require(options.block_mask->scalar_type() == (partial ? ScalarType::Int : ScalarType::Bool),
          "block_mask must be int32 with partial blocks, and else bool");
  const ScoreTensor states = entries_of(*options.block_mask, size);
  BlockMask& mask = params.options.block_mask = {
      states.data, states.batch_stride, states.head_stride, states.query_stride, states.key_stride, nullptr,
      0,           size == 64 ? 6 : 7};
  if (partial) {
    require(partial->dim() == 4 && partial->size(0) > 0, "partial_blocks must have a block");
    require_tensor(*partial, ScalarType::Byte, {partial->size(0), 2, size, size / 8});
    mask.partial = static_cast<const uint64_t*>(dense_data_of(*partial));
    mask.last_partial = as_size(partial->size(0) - 1);
  }
  problem.has_mask = true;
  problem.block_size = size;
  problem.block_axes = {states.batch_stride != 0, states.head_stride != 0, true, true};
}

void AttentionCall::read_score_options(const AttentionOptions& options) {
  Problem& problem = params.problem;
  Options& result = params.options;
  if (options.mask) {
    require(options.mask->scalar_type() == ScalarType::Bool, "mask must be bool");
    const ScoreTensor& mask = result.mask = entries_of(*options.mask);
    problem.has_mask = problem.has_dense_mask = true;
    problem.mask_axes = {mask.batch_stride != 0, mask.head_stride != 0, mask.query_stride != 0,
                         mask.key_stride != 0};
  }
  if (options.block_mask) read_block_mask(options);
  if (options.bias) {
    const DType dtype = dtype_of(*options.bias);
    result.bias = {entries_of(*options.bias), dtype, lowest_of(dtype)};
    const Sizes sizes = options.bias->sizes();
    problem.bias.axes = {sizes[0] == problem.batch, sizes[1] == problem.heads_q,
                         sizes[2] == problem.seqlen_q(), sizes[3] == problem.seqlen_k()};
    const Bias& bias = result.bias;
    problem.bias.stored = {bias.batch_stride != 0, bias.head_stride != 0, bias.query_stride != 0,
                           bias.key_stride != 0};
    problem.bias.has_half_pairs = bias.in_pairs && dtype != DType::kFloat32;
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
  const bool general_besides_cap = options.bias || options.alibi_slopes || options.dropout_p > 0;
  problem.has_softcap = options.softcap > 0;
  problem.only_softcap = problem.has_softcap && !general_besides_cap;
  problem.tier = general_besides_cap || problem.has_softcap ? Tier::kGeneral : Tier::kPlain;
  problem.has_dropout = options.dropout_p > 0;
  problem.may_decode = !problem.has_mask && !options.bias && !problem.has_dropout;
}

}  // namespace flash_ext::bindings
