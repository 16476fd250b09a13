// Turns the arguments of an attention op into what the kernels take. Python has already explained any
// mistake; the checks here keep a direct call of an op from reaching memory that it does not own.
#pragma once

#include <array>
#include <vector>

#include "attention/plan/forward_plan.h"
#include "bindings/cuda/attention_options.h"

namespace flash_ext::bindings {

// Null unless that side is packed.
struct Offsets {
  const Tensor* of_queries = nullptr;
  const Tensor* of_keys = nullptr;
};

void require_attention_tensor(const Tensor& tensor, int gpu, ScalarType type, Sizes shape);

inline int as_size(int64_t value) {
  require(value >= 0 && value <= attention::kMaxLength, "attention takes sizes up to 2^30");
  return static_cast<int>(value);
}

struct KeySizes {
  int64_t heads, length, value_width;
  bool int4_cache = false;  // These two are as in Problem.
  bool values_in_keys = false;
};

struct ForwardResults {
  Tensor out;
  Tensor lse;
  OptionalTensor row_stats{};
  OptionalTensor out_residual{};
};

class AttentionCall {
 public:
  AttentionCall(const Tensor& q, const Tensor& k, const Tensor& v, Offsets offsets,
                const AttentionOptions& options);
  // Leaves the keys and values to the caller.
  AttentionCall(const Tensor& q, KeySizes keys, Offsets offsets, const AttentionOptions& options,
                bool follows_append = false);

  const DeviceScope device;
  attention::Params params{};  // but for the results and the workspace
  attention::KernelId kernel{};

  bool has_no_queries() const;
  std::array<int64_t, 4> out_shape() const;
  std::array<int64_t, 3> lse_shape() const;
  std::array<int64_t, 5> residual_shape() const;

  void require_tensor(const Tensor& tensor, ScalarType type, Sizes shape) const {
    require_attention_tensor(tensor, gpu_, type, shape);
  }

  // These copy a tensor that the kernels cannot read as it is. The copy lives as long as the call.
  attention::HalfTensor rows_of(const Tensor& tensor);
  attention::HalfTensor pages_of(const Tensor& tensor);  // of a cache, which is never packed
  void* dense_data_of(const Tensor& tensor);

  attention::ScoreTensor entries_of(const Tensor& tensor, int block_size = 1) const;
  char* allocate(const attention::Workspace& workspace);

  // `full` brings what a call on a cache has besides `params`.
  ForwardResults forward(ScalarType type, bool for_backward, attention::ForwardParams full = {});

 private:
  void read_sizes(const Tensor& q, KeySizes keys, const AttentionOptions& options);
  void read_offsets(Offsets offsets, const AttentionOptions& options);
  void read_options(const AttentionOptions& options);
  void read_block_mask(const AttentionOptions& options);
  void read_score_options(const AttentionOptions& options);

  std::array<int64_t, 4> shape(int heads, int rows, int width) const;
  const Tensor& keep_copy(const Tensor& tensor);

  int gpu_;
  int head_dim_, row_dim_;  // among a tensor's four dimensions
  std::vector<Tensor> kept_;
};

}  // namespace flash_ext::bindings
