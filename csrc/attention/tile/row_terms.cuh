// Makes the terms that backward needs of each query (RowTerm), from what forward saved.
#pragma once

#include "attention/model/block.h"
#include "attention/model/workspace.h"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

// Of one query, which may be padding. It reads when it is made, so that the caller's own reads can overlap.
class QueryTerms {
 public:
  FLASH_EXT_DEVICE QueryTerms(const BackwardParams& params, const BlockPlace& place, int head, int row)
      : params_(params), place_(place), head_(head), row_(row) {
    const int64_t index = row_index(params.problem, place.row_origin, head, min(row, place.band.rows - 1));
    stats_ = params.row_stats[index];
    dlse_ = params.dlse != nullptr ? params.dlse[index] : 0.f;
  }

  FLASH_EXT_DEVICE float sink_weight() const {
    const Sinks& sinks = params_.options.sinks;
    if (sinks.data == nullptr || is_empty()) return 0.f;
    const float score = sink_score(load_element(sinks.data, head_, sinks.dtype), params_.scale);
    return fast_exp2((score - stats_.max) * params_.scale.base2 - stats_.log2_sum);
  }

  // `product` is rowsum(dO * O), which equals rowsum(P * dP).
  FLASH_EXT_DEVICE void write(const BackwardTensors& tensors, float product) const {
    const Problem& problem = params_.problem;
    if (row_ >= round_up(place_.band.rows, kQueryAlignment)) return;
    const bool empty = is_empty();
    const float scaled_max = stats_.max * params_.scale.base2, delta = empty ? 0.f : product - dlse_;
    const bool shifted = !empty && is_huge(scaled_max);

    const int origin = padded_origin(problem, place_.sequence, place_.row_origin);
    const auto term = [&](RowTerm which) -> float& { return tensors.terms.at(origin, head_, which)[row_]; };
    term(kOffset) = empty ? INFINITY : shifted ? stats_.log2_sum : scaled_max + stats_.log2_sum;
    term(kDelta) = delta;
    term(kShift) = shifted ? stats_.max : 0.f;
    if (shifted) *tensors.any_shift = 1;

    // A sink has no value, so its dP is 0.
    if (tensors.sink_shares != nullptr && row_ < place_.band.rows)
      tensors.sink_shares[sink_share_index(problem, place_.row_origin, head_, row_)] = -sink_weight() * delta;
  }

 private:
  FLASH_EXT_DEVICE bool is_empty() const { return stats_.max == -INFINITY || row_ >= place_.band.rows; }

  const BackwardParams& params_;
  const BlockPlace place_;
  const int head_, row_;
  RowStats stats_;
  float dlse_;
};

}  // namespace flash_ext::attention
