// Backward's register maths: probabilities again from the scores, then the gradient of the scores.
// A tile's queries are its rows in the dQ kernel and its columns in the dK and dV kernels.
#pragma once

#include "attention/model/workspace.h"
#include "attention/tile/bias_gradient.cuh"
#include "attention/tile/dropout.cuh"
#include "attention/tile/logits.cuh"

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

  // read(term, r) gives a term of one of this thread's rows.
  template <class Read>
  FLASH_EXT_DEVICE void load(Read read) {
    bool any = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (const RowTerm term : {kOffset, kDelta, kShift}) values[term][r] = read(term, r);
      any |= values[kShift][r] != 0.f;
    }
    shifted = __any_sync(kWholeWarp, any);
  }

  // `warp_row` counts from the start of the tile.
  template <int kQueries>
  FLASH_EXT_DEVICE void load(const TermTile<kQueries>& tile, int warp_row) {
    load([&](RowTerm term, int r) { return tile.planes[term][FragmentCoords::of_warp(warp_row, 0).row(r)]; });
  }

  FLASH_EXT_DEVICE bool any_shift() const { return shifted; }
  FLASH_EXT_DEVICE float operator()(RowTerm term, int r, int) const { return values[term][r]; }
};

// Queries along the columns: too many for registers, so each term is read when it is needed.
template <int kQueries>
struct TermsByColumn {
  const TermTile<kQueries>& tile;
  bool shifted;  // any query of the call. Looking at this tile's would wait for shared memory.
  int first_pair = threadIdx.x % 4;  // of this thread's columns

  FLASH_EXT_DEVICE bool any_shift() const { return shifted; }
  FLASH_EXT_DEVICE float operator()(RowTerm term, int, int c) const {
    const float2 pair = (reinterpret_cast<const float2*>(tile.planes[term]) + first_pair)[c / 2 * 4];
    return c % 2 == 0 ? pair.x : pair.y;
  }
};

// The same, but the first kRoom offsets are read before they are needed, and so are the deltas if all fit.
template <int kQueries, int kRoom>
struct TermsReadEarly : TermsByColumn<kQueries> {
  float early[kShift][kRoom];

  static FLASH_EXT_DEVICE constexpr bool is_early(RowTerm term, int c) {
    return c < kQueries / 4 && c < kRoom && (term == kOffset || (term == kDelta && kQueries / 4 <= kRoom));
  }

  FLASH_EXT_DEVICE void read(RowTerm term) {
#pragma unroll
    for (int c = 0; c < kRoom; ++c) {
      if (is_early(term, c)) early[term][c] = TermsByColumn<kQueries>::operator()(term, 0, c);
    }
  }

  FLASH_EXT_DEVICE float operator()(RowTerm term, int r, int c) const {
    return is_early(term, c) ? early[term][c] : TermsByColumn<kQueries>::operator()(term, r, c);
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

// The general tier's whole step from S and dP to P and dS. It is ordered so that no third tile is needed.
// With kBeforeCap, dS is the gradient of the scores as the product made them, else that of the logits.
template <bool kBeforeCap, int kHeight, int kWidth, class Terms, class ScoreTile>
FLASH_EXT_DEVICE void general_gradient(Fragment<kHeight, kWidth>& gradient, Fragment<kHeight, kWidth>& scores,
                                       const KeptWeights<kHeight, kWidth>& kept, const Terms& terms,
                                       const ScoreTile& tile, float scale, int slice = 0) {
  const Options& options = tile.options;
  if (options.dropout.seed != nullptr) kept.apply(gradient);
  gradient.for_each(
      [&](float& x, int r, int c) { x = fmaf(x, options.dropout.scale, -terms(kDelta, r, c)); });
  if (__builtin_expect(options.cap_factor != 0.f, false)) {
    cap_scores(scores, options.cap_factor);
    if constexpr (kBeforeCap) {
      gradient.for_each([&](float& x, int r, int c) { x *= fmaf(-scores(r, c), scores(r, c), 1.f); });
    }
  }
  add_and_mask(scores, tile);
  scores_to_probabilities(scores, terms, scale);
  gradient.for_each([&](float& x, int r, int c) { x *= scores(r, c); });
  // Of the launches that make dS, exactly one holds keys.
  if (!ScoreTile::kRowsAreQueries && slice == 0 &&
      __builtin_expect(options.bias_gradient.data != nullptr, false))
    store_bias_gradient(gradient, tile);
}

}  // namespace flash_ext::attention
