// Delta by its definition, the sum of P * dP along a row, for the queries whose rowsum(dO * O) is too coarse.
// passes/find_sensitive_rows.cu says which those are. A launch for this is one for dQ without its last
// product: with a delta of 0, the dS that it makes is P * dP.
#pragma once

#include "attention/tile/row_terms.cuh"
#include "attention/tile/score_gradient.cuh"

namespace flash_ext::attention {

// Whether any query of a block is sensitive. Those of a pass's block all are, or none.
template <int kBlockRows>
FLASH_EXT_DEVICE bool needs_summed_deltas(const Problem& problem, const BackwardTensors& tensors,
                                          const BlockPlace& place, int head) {
  const float* const deltas = tensors.summed_deltas + row_index(problem, place.row_origin, head, 0);
  bool needed = false;
#pragma unroll
  for (int row = 0; row < kBlockRows; row += kPassRows)
    needed |= !isnan(deltas[clamped(place.first_row + row, 0, place.band.rows - 1)]);
  return needed;
}

// For a thread's kRows queries. `terms_of(r)` gives the QueryTerms of one.
template <int kRows>
class DeltaSums {
 public:
  template <class TermsOf>
  FLASH_EXT_DEVICE void start(TermsByRow<kRows>& held, TermsOf terms_of) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) weighted_[r] = weights_[r] = 0;
    held.load([&](RowTerm term, int r) {
      QueryTerms terms = terms_of(r);
      terms.finish(0.f);
      return term == kDelta ? 0.f : terms[term];
    });
  }

  template <class Scores>
  FLASH_EXT_DEVICE void add(Scores& weighted, const Scores& weights) {
    float weighted_of_tile[kRows] = {}, weights_of_tile[kRows] = {};
    weighted.for_each([&](float& x, int r, int c) {
      weighted_of_tile[r] += x;
      weights_of_tile[r] += weights(r, c);
    });
#pragma unroll
    for (int r = 0; r < kRows; ++r) weighted_[r] += weighted_of_tile[r], weights_[r] += weights_of_tile[r];
  }

  template <class TermsOf>
  FLASH_EXT_DEVICE void write(TermsOf terms_of) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float weighted = sum_across_row(weighted_[r]), weights = sum_across_row(weights_[r]);
      if (threadIdx.x % 4 == 0) terms_of(r).write_summed_delta(weighted, weights);
    }
    __syncwarp();
  }

 private:
  double weighted_[kRows], weights_[kRows];  // In fp32, thousands of tiles would add up their roundings.
};

}  // namespace flash_ext::attention
