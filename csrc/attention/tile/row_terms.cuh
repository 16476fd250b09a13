// Makes the terms that backward needs of each query (RowTerm), from what forward saved and from dO and O.
#pragma once

#include "attention/model/block.h"
#include "attention/model/workspace.h"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

inline constexpr int kChannelsPerPiece = 8;

FLASH_EXT_DEVICE uint4 piece_or_zero(const uint16_t* row, int channel, int width) {
  return channel < width ? *reinterpret_cast<const uint4*>(row + channel) : uint4{};
}

template <DType kType>
FLASH_EXT_DEVICE float dot(uint4 a, uint4 b) {
  const auto pair = [](uint32_t x, uint32_t y) {
    const float2 left = unpack_pair<kType>(x);
    const float2 right = unpack_pair<kType>(y);
    return fmaf(left.x, right.x, left.y * right.y);
  };
  return (pair(a.x, b.x) + pair(a.y, b.y)) + (pair(a.z, b.z) + pair(a.w, b.w));
}

// Of one query, which may be padding. It reads when it is made, so that the caller's own reads can overlap.
class QueryTerms {
 public:
  FLASH_EXT_DEVICE QueryTerms(const BackwardParams& params, const BlockPlace& place, int head, int row)
      : params_(params), place_(place), head_(head), row_(row) {
    const int64_t index = row_index(params.problem, place.row_origin, head, real_row());
    stats_ = params.row_stats[index];
    dlse_ = params.dlse != nullptr ? params.dlse[index] : 0.f;
  }

  // Where the nearest real query's row of a tensor is.
  FLASH_EXT_DEVICE const uint16_t* row_of(const HalfTensor& tensor) const {
    return tensor.at(place_.row_origin, head_, real_row());
  }

  // `product` is rowsum(dO * O).
  FLASH_EXT_DEVICE void finish(float product) {
    const bool empty = is_empty();
    const float scaled_max = stats_.max * params_.scale.base2;
    const bool shifted = !empty && is_huge(scaled_max);
    values_[kOffset] = empty ? INFINITY : shifted ? stats_.log2_sum : scaled_max + stats_.log2_sum;
    values_[kDelta] = empty ? 0.f : product - dlse_;
    values_[kShift] = shifted ? stats_.max : 0.f;
  }

  FLASH_EXT_DEVICE float operator[](RowTerm term) const { return values_[term]; }

  // One thread calls it for each query.
  FLASH_EXT_DEVICE void write(const BackwardTensors& tensors) const {
    const Problem& problem = params_.problem;
    if (row_ < 0 || row_ >= round_up(place_.band.rows, kQueryAlignment)) return;
    const int origin = padded_origin(problem, place_.sequence, place_.row_origin);
#pragma unroll
    for (const RowTerm term : {kOffset, kDelta, kShift})
      tensors.terms.at(origin, head_, term)[row_] = values_[term];
    if (values_[kShift] != 0.f) *tensors.any_shift = 1;

    // A sink has no value, so its dP is 0.
    if (tensors.sink_shares != nullptr && row_ == real_row()) {
      const Sinks& sinks = params_.options.sinks;
      const float score = sink_score(load_element(sinks.data, head_, sinks.dtype), params_.scale);
      const float weight = fast_exp2((score - stats_.max) * params_.scale.base2 - stats_.log2_sum);
      tensors.sink_shares[sink_share_index(problem, place_.row_origin, head_, row_)] =
          is_empty() ? 0.f : -weight * values_[kDelta];
    }
  }

 private:
  FLASH_EXT_DEVICE int real_row() const { return clamped(row_, 0, place_.band.rows - 1); }
  FLASH_EXT_DEVICE bool is_empty() const { return stats_.max == -INFINITY || row_ != real_row(); }

  const BackwardParams& params_;
  const BlockPlace place_;
  const int head_, row_;
  RowStats stats_;
  float dlse_;
  float values_[kRowTermCount];
};

}  // namespace flash_ext::attention
