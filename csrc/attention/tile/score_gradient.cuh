// Backward's register maths: probabilities again from the scores, then the gradient of the scores.
// A tile's queries are its rows in the dQ kernel and its columns in the dK and dV kernels.
#pragma once

#include "attention/model/workspace.h"
#include "attention/tile/fragment.cuh"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

// The row terms of kQueries queries, in shared memory.
template <int kQueries>
struct alignas(128) TermTile {
  static constexpr int kBytes = kRowTermCount * kQueries * sizeof(float);
  float planes[kRowTermCount][kQueries];
};

// Queries along the rows: a thread keeps the terms of its few rows in registers.
template <int kRows>
struct TermsByRow {
  float values[kRowTermCount][kRows];
  bool shifted;

  // `warp_row` counts from the start of the tile.
  template <int kQueries>
  FLASH_EXT_DEVICE void load(const TermTile<kQueries>& tile, int warp_row) {
    const auto coords = FragmentCoords::of_warp(warp_row, 0);
    bool any = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int term = 0; term < kRowTermCount; ++term) values[term][r] = tile.planes[term][coords.row(r)];
      any |= values[kShift][r] != 0.f;
    }
    shifted = __any_sync(kWholeWarp, any);
  }

  FLASH_EXT_DEVICE bool any_shift() const { return shifted; }
  FLASH_EXT_DEVICE float operator()(RowTerm term, int r, int) const { return values[term][r]; }
};

// Queries along the columns: too many for registers, so each term is read when it is needed.
template <int kQueries>
struct TermsByColumn {
  const TermTile<kQueries>& tile;
  bool shifted;

  FLASH_EXT_DEVICE explicit TermsByColumn(const TermTile<kQueries>& terms) : tile(terms) {
    static_assert(kQueries <= 4 * 32 && kQueries % 4 == 0);
    const int piece = min_of<int>(threadIdx.x % 32, kQueries / 4 - 1);
    const uint4 bits = reinterpret_cast<const uint4*>(tile.planes[kShift])[piece];
    shifted = __any_sync(kWholeWarp, (bits.x | bits.y | bits.z | bits.w) != 0);
  }

  FLASH_EXT_DEVICE bool any_shift() const { return shifted; }
  FLASH_EXT_DEVICE float operator()(RowTerm term, int, int c) const {
    const auto coords = FragmentCoords::of_warp(0, 0);
    const float2 pair = *reinterpret_cast<const float2*>(&tile.planes[term][coords.col(c - c % 2)]);
    return c % 2 == 0 ? pair.x : pair.y;
  }
};

template <class Scores, class Terms>
FLASH_EXT_DEVICE void scores_to_probabilities(Scores& scores, const Terms& terms, float scale) {
  if (__builtin_expect(terms.any_shift(), false)) {
    scores.for_each([&](float& score, int r, int c) { score -= terms(kShift, r, c); });
  }
  scores.for_each(
      [&](float& score, int r, int c) { score = fast_exp2(fmaf(score, scale, -terms(kOffset, r, c))); });
}

// Turns dP into dS. The scale on the scores is left for the finished dQ or dK.
template <class Scores, class Terms>
FLASH_EXT_DEVICE void softmax_gradient(Scores& gradient, const Scores& probabilities, const Terms& terms) {
  gradient.for_each([&](float& x, int r, int c) { x = probabilities(r, c) * (x - terms(kDelta, r, c)); });
}

}  // namespace flash_ext::attention
