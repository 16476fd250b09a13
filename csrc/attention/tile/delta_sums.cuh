// Corrects the delta of the queries whose rowsum(dO * O) is too coarse; passes/sensitive_rows.cuh says
// which those are. With the right delta a row of dS sums to zero, so its sum is the error. The launch for
// this is the one for dQ with that sum in place of its last product.
#pragma once

#include "attention/tile/row_terms.cuh"
#include "attention/tile/score_gradient.cuh"

namespace flash_ext::attention {

// The queries of a pass's block are all sensitive, or none is.
template <int kBlockRows>
FLASH_EXT_DEVICE bool has_sensitive_rows(const Problem& problem, const BackwardTensors& tensors,
                                         const BlockPlace& place, int head) {
  const bool* const sensitive = tensors.sensitive + row_index(problem, place.row_origin, head, 0);
  bool any = false;
#pragma unroll
  for (int row = 0; row < kBlockRows; row += kPassRows)
    any |= sensitive[clamped(place.first_row + row, 0, place.band.rows - 1)];
  return any;
}

// For a thread's kRows queries.
template <int kRows>
struct DeltaSums {
  float of_row[kRows];

  FLASH_EXT_DEVICE void clear() {
    for (float& sum : of_row) sum = 0.f;
  }

  template <class Scores>
  FLASH_EXT_DEVICE void add(Scores& gradient) {
    float of_tile[kRows] = {};
    gradient.for_each([&](float& x, int r, int) { of_tile[r] += x; });
#pragma unroll
    for (int r = 0; r < kRows; ++r) of_row[r] += of_tile[r];
  }

  // `used` are the terms that dS was made with.
  FLASH_EXT_DEVICE void correct_terms(const TermsByRow<kRows>& used, const BackwardParams& params,
                                      const BackwardTensors& tensors, const BlockPlace& place, int head,
                                      int warp_row) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = sum_across_row(of_row[r]), delta = used(kDelta, r, 0);
      const int row = FragmentCoords::of_warp(warp_row, 0).row(r);
      if (threadIdx.x % 4 == 0 && row >= 0 && row < place.band.rows &&
          tensors.sensitive[row_index(params.problem, place.row_origin, head, row)]) {
        const QueryTerms terms(params, place, head, row);
        terms.write(tensors,
                    delta + (sum - delta * terms.sink_weight()));  // A sink is an entry whose dP is 0.
      }
      __syncwarp();
    }
  }
};

}  // namespace flash_ext::attention
