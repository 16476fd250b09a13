// Makes the terms that backward needs of each query (RowTerm), from what forward saved and from dO and O.
#pragma once

#include "attention/model/block.h"
#include "attention/model/workspace.h"
#include "attention/tile/residual.cuh"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

inline constexpr int kChannelsPerPiece = 8;

FLASH_EXT_DEVICE uint4 piece_or_zero(const uint16_t* row, int channel, int width) {
  return channel < width ? *reinterpret_cast<const uint4*>(row + channel) : uint4{};
}

// Of one query, which may be padding. It reads when it is made, so that the caller's own reads can overlap.
class QueryTerms {
 public:
  FLASH_EXT_DEVICE QueryTerms(const BackwardParams& params, const BackwardTensors& tensors,
                              const BlockPlace& place, int head, int row)
      : params_(params), tensors_(tensors), place_(place), head_(head), row_(row) {
    stats_ = params.row_stats[index()];
    dlse_ = params.dlse != nullptr ? params.dlse[index()] : 0.f;
    summed_delta_ = tensors.summed_deltas != nullptr ? tensors.summed_deltas[index()] : NAN;
  }

  // These two read the nearest real query's row.
  FLASH_EXT_DEVICE uint4 dout_piece(int channel) const { return piece_of(params_.dout, channel); }

  FLASH_EXT_DEVICE OutputPiece out_piece(int channel) const {
    const int group = channel / kResidualGroup, thread = channel / kChannelsPerPiece % 4;
    OutputPiece piece{piece_of(params_.out, channel), {0, 0}};
    if (params_.out_residual != nullptr && group < residual_groups(params_.problem)) {
      piece.residual = __ldcs(residual_of(params_, place_.row_origin, head_, real_row(), group, thread));
    }
    return piece;
  }

  // `product` is rowsum(dO * O).
  FLASH_EXT_DEVICE void finish(float product) {
    const bool empty = is_empty();
    const float scaled_max = stats_.max * params_.scale.base2;
    const bool shifted = !empty && is_huge(scaled_max);
    values_[kOffset] = empty ? INFINITY : shifted ? stats_.log2_sum : scaled_max + stats_.log2_sum;
    values_[kDelta] = empty ? 0.f : (isnan(summed_delta_) ? product : summed_delta_) - dlse_;
    values_[kShift] = shifted ? stats_.max : 0.f;
  }

  FLASH_EXT_DEVICE float operator[](RowTerm term) const { return values_[term]; }

  // One thread calls it for each query.
  FLASH_EXT_DEVICE void write() const {
    const Problem& problem = params_.problem;
    if (row_ < 0 || row_ >= round_up(place_.band.rows, kQueryAlignment)) return;
    const int origin = padded_origin(problem, place_.sequence, place_.row_origin);
#pragma unroll
    for (const RowTerm term : {kOffset, kDelta, kShift})
      tensors_.terms.at(origin, head_, term)[row_] = values_[term];
    if (values_[kShift] != 0.f) *tensors_.any_shift = 1;

    // A sink has no value, so its dP is 0.
    if (tensors_.sink_shares != nullptr && row_ == real_row()) {
      tensors_.sink_shares[sink_share_index(problem, place_.row_origin, head_, row_)] =
          is_empty() ? 0.f : -sink_weight() * values_[kDelta];
    }
  }

  // From the row's sums of P * dP and of P. The weights add up to 1 but for their rounding, which matters.
  // It replaces the terms of the pass before, and leaves the delta for a later launch that makes them.
  FLASH_EXT_DEVICE void write_summed_delta(float weighted, float weights) {
    if (is_empty() || isnan(summed_delta_)) return;
    if (params_.options.sinks.data != nullptr) weights += sink_weight();
    tensors_.summed_deltas[index()] = summed_delta_ = weighted / weights;
    finish(summed_delta_);
    write();
  }

 private:
  FLASH_EXT_DEVICE int real_row() const { return clamped(row_, 0, place_.band.rows - 1); }
  FLASH_EXT_DEVICE bool is_empty() const { return stats_.max == -INFINITY || row_ != real_row(); }

  FLASH_EXT_DEVICE int64_t index() const {
    return row_index(params_.problem, place_.row_origin, head_, real_row());
  }

  FLASH_EXT_DEVICE uint4 piece_of(const HalfTensor& tensor, int channel) const {
    return piece_or_zero(tensor.at(place_.row_origin, head_, real_row()), channel, params_.problem.dims.v);
  }

  FLASH_EXT_DEVICE float sink_weight() const {
    const Sinks& sinks = params_.options.sinks;
    const float score = sink_score(load_element(sinks.data, head_, sinks.dtype), params_.scale);
    return fast_exp2((score - stats_.max) * params_.scale.base2 - stats_.log2_sum);
  }

  const BackwardParams& params_;
  const BackwardTensors& tensors_;
  const BlockPlace place_;
  const int head_, row_;
  RowStats stats_;
  float dlse_;
  float summed_delta_;
  float values_[kRowTermCount];
};

}  // namespace flash_ext::attention
