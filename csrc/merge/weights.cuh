// The weights of a row's parts: a softmax over their lses, which arrive a few at a time.
#pragma once

#include "common/vector.cuh"

namespace flash_ext {

// A part that saw no key has this lse. It has no weight and no gradient, whatever its output holds.
constexpr float kNoKeys = -INFINITY;

// Weights are always relative to the parts added so far, so no sum grows past its largest term. A NaN lse
// makes the total NaN, and with it every weight.
class PartWeights {
 public:
  // Returns the weight that is left to all the earlier parts together.
  template <int kCount>
  FLASH_EXT_DEVICE float add(const Floats<kCount>& lses) {
    const float earlier_peak = peak_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) peak_ = fmaxf(peak_, lses[i]);
    const float earlier = total_ == 0.0f ? 0.0f : total_ * term(earlier_peak);
    total_ = earlier;
#pragma unroll
    for (int i = 0; i < kCount; ++i) total_ += term(lses[i]);
    inverse_total_ = total_ == 0.0f ? 0.0f : fast_reciprocal(total_);
    return earlier * inverse_total_;
  }

  FLASH_EXT_DEVICE float weight(float lse) const { return term(lse) * inverse_total_; }

  FLASH_EXT_DEVICE float merged_lse() const { return peak_ + logf(total_); }

 private:
  FLASH_EXT_DEVICE float term(float lse) const { return expf(lse - (peak_ == kNoKeys ? 0.0f : peak_)); }

  float peak_ = kNoKeys, total_ = 0.0f, inverse_total_ = 0.0f;
};

}  // namespace flash_ext
