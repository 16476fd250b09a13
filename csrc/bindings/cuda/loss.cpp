#include "loss/loss.h"

#include "bindings/cuda/row_layout.h"
#include "bindings/cuda/wrong_index.h"
#include "common/integer.h"

namespace flash_ext::bindings {
namespace {

template <class T>
const T* one_for_each_row(const Tensor& tensor, ScalarType type, const Tensor& logits) {
  require_on_device(tensor, logits.get_device_index());
  require(tensor.scalar_type() == type && tensor.numel() == logits.sizes()[0] && tensor.is_contiguous(),
          "targets and gains must be contiguous, int64 and float32, with an entry for each row");
  return static_cast<const T*>(tensor.data_ptr());
}

Tensor cross_entropy_rows(const Tensor& logits, const Tensor& target, const OptionalTensor& gains,
                          int64_t words, int64_t first_token, int64_t ignore_index, double label_smoothing,
                          double softcap, double scale) {
  require(logits.is_cuda() && logits.dim() == 2 && logits.is_contiguous(),
          "logits must be a contiguous matrix on a GPU");
  const DeviceScope scope(logits);
  const int64_t tokens = checked_row_count(logits.sizes()), width = logits.sizes()[1];
  require(words > 0 && width == round_up<int64_t>(words, kVectorSize),
          "rows of logits must be padded to the next multiple of 8");
  require(scale > 0 && softcap >= 0, "scale must be positive, and softcap not negative");
  Tensor losses = scope.empty({tokens}, ScalarType::Float);
  if (tokens == 0) return losses;

  CrossEntropy problem = {};
  problem.tokens = static_cast<uint32_t>(tokens);
  problem.words = static_cast<int>(words);
  problem.logits = dense_rows(logits.data_ptr(), dtype_of(logits), static_cast<int>(width));
  require(problem.logits.aligned, "logits must start on a multiple of 16 bytes");
  problem.targets = one_for_each_row<int64_t>(target, ScalarType::Long, logits);
  problem.gains = gains ? one_for_each_row<float>(*gains, ScalarType::Float, logits) : nullptr;
  problem.losses = static_cast<float*>(losses.data_ptr());
  problem.ignore_index = ignore_index;
  problem.label_smoothing = static_cast<float>(label_smoothing);
  problem.softcap = static_cast<float>(softcap);
  problem.scale = static_cast<float>(scale);
  problem.reporter = index_reporter(attention::Caller::kLinearCrossEntropy);
  problem.first_token = static_cast<int>(first_token);
  throw_if_error(run_cross_entropy(problem, scope.info(), scope.stream()));
  return losses;
}

Tensor scale_sums(const Tensor& sums, const Tensor& factor, ScalarType dtype) {
  const DeviceScope scope(sums);
  require_on_device(factor, sums.get_device_index());
  require(factor.scalar_type() == ScalarType::Float && factor.numel() == 1, "factor must be one float32");
  RowLayout layout(scope, sums);
  ScaledSums problem = {};
  layout.add(problem.sums, sums);
  Tensor out = layout.add_output(problem.out, dtype);
  if (layout.empty()) return out;
  problem.space = layout.finish_elementwise();
  problem.factor = static_cast<const float*>(factor.data_ptr());
  throw_if_error(run_scale_sums(problem, scope.stream()));
  return out;
}

}  // namespace

FLASH_EXT_CUDA_OPS(m) {
  m.impl("cross_entropy_rows", TORCH_BOX(&cross_entropy_rows));
  m.impl("scale_sums", TORCH_BOX(&scale_sums));
}

}  // namespace flash_ext::bindings
