// What the ops on 16-bit and on INT4 caches share: the checks of their indices and of their new tokens.
#pragma once

#include "attention/passes/cache_passes.h"
#include "bindings/cuda/attention_call.h"

namespace flash_ext::bindings {

struct CacheSizes {
  int64_t pages, page_size, heads;
};

class CacheLayout {
 public:
  // `tokens` is q or k_new.
  CacheLayout(const Tensor& tokens, CacheSizes sizes, const OptionalTensor& table,
              const OptionalTensor& offsets, bool heads_first);

  bool packed;
  int batch, heads, capacity;
  attention::Pages pages;

  attention::CacheIndices indices(const Tensor& lengths, const OptionalTensor& starts, int64_t appended,
                                  int64_t caller) const;

  // Of int32 or bool.
  template <class Element>
  const Element* data_of(const Tensor& tensor, Sizes shape) const {
    require_tensor(tensor, std::is_same_v<Element, bool> ? ScalarType::Bool : ScalarType::Int, shape);
    require(tensor.is_contiguous(), "the indices of a cache must be contiguous");
    return static_cast<const Element*>(tensor.data_ptr());
  }

  void require_tensor(const Tensor& tensor, ScalarType type, Sizes shape) const {
    require_attention_tensor(tensor, gpu_, type, shape);
  }
  void require_16_bit_cache(const Tensor& cache, int width) const;

  int tokens_in(const Tensor& tokens) const { return as_size(tokens.size(row_dim_)); }
  attention::StridedTensor<uint16_t> strided(const Tensor& tensor) const;

  // But for where a 16-bit cache lies, the verdicts, and what only the checks need.
  attention::AppendParams append_params(const Tensor& k_new, const Tensor& v_new,
                                        const attention::CacheIndices& indices) const;
  // Adds the last two, and returns the verdicts. `scratch` must outlive the launch.
  Tensor prepare_checks(attention::AppendParams& params, const DeviceScope& device, int64_t queries,
                        int64_t window_left, OptionalTensor& scratch) const;

  // Makes `call` one on this cache. Returns what its kernels need besides the keys and values.
  attention::ForwardParams forward_params(AttentionCall& call, const attention::CacheIndices& indices,
                                          const OptionalTensor& wrong_sequences, int64_t num_splits) const;

 private:
  std::array<int64_t, 4> shape_of(int first, int rows, int width) const;

  int gpu_;
  ScalarType type_;
  int head_dim_, row_dim_, page_size_;
  const int* offsets_ = nullptr;
};

}  // namespace flash_ext::bindings
