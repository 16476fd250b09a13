// Softmax over a row that arrives one tile at a time, in base 2.
#pragma once

#include <cfloat>
#include <cmath>

#include "attention/model/params.h"
#include "common/element.cuh"
#include "common/fragment.cuh"

namespace flash_ext::attention {

// score * scale - max * scale is one instruction, but it is off by the rounding of max * scale. Past this
// size that matters, and the maximum is subtracted first. An empty row's -inf counts as huge too.
FLASH_EXT_DEVICE bool is_huge(float scaled_max) { return fabsf(scaled_max) > 1024.f; }

// A sink's logit, in the units of the scores. Both passes must round it alike. One too large for those units
// still outweighs every score as the largest float.
FLASH_EXT_DEVICE float sink_score(float logit, const Scale& scale) {
  const float score = __fmul_rn(logit, fast_reciprocal(scale.natural));
  return isinf(score) && logit != -INFINITY ? copysignf(FLT_MAX, score) : score;
}

// The logit of a head's sink. Rows in no sequence have none.
FLASH_EXT_DEVICE float sink_of(const Params& params, int sequence, int head) {
  const Sinks& sinks = params.options.sinks;
  const bool exists = sinks.data != nullptr && params.problem.has_sequence(sequence);
  return exists ? load_element(sinks.data, head, sinks.dtype) : -INFINITY;
}

// A sink that is the maximum is taken as it was given, since its score may have overflowed.
FLASH_EXT_DEVICE float log_sum_exp(RowStats stats, float sink, const Scale& scale) {
  return fmaf(stats.log2_sum, kLn2, stats.max == sink_score(sink, scale) ? sink : stats.max * scale.natural);
}

// What brings weights from one maximum to another that is no less. Both may be -inf.
FLASH_EXT_DEVICE float shrink(float max, float new_max, float scale) {
  return max == new_max ? 1.f : fast_exp2((max - new_max) * scale);
}

template <int kRows>
struct RowFactors {
  float of_row[kRows];

  template <class Accumulator>
  FLASH_EXT_DEVICE void apply(Accumulator& accumulator) const {
    accumulator.for_each([&](float& x, int r, int) { x *= of_row[r]; });
  }
};

// What brings earlier results to the rows' new maxima.
template <int kRows>
struct Correction : RowFactors<kRows> {
  bool needed;  // the same for the whole warp; without it the factors are not set
};

template <int kRows>
struct OnlineSoftmax {
  // A row's maximum moves only for a score whose weight would pass 2^kSlack. After the first tile that is
  // rare, so most tiles need no exchange between threads and no correction.
  static constexpr float kSlack = 3.f;

  float max[kRows];  // of the unscaled scores so far, within that slack
  float sum[kRows];  // of this thread's columns, until the row ends
  bool unusual;      // some maximum in the warp is huge, or more than the slack below 0

  // The state before any score, for a caller that uses `update` alone.
  FLASH_EXT_DEVICE void clear() {
    unusual = true;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      max[r] = -INFINITY;
      sum[r] = 0.f;
    }
  }

  // Turns a row's first scores into weights relative to its maximum.
  template <class Scores>
  FLASH_EXT_DEVICE void start(Scores& scores, float scale) {
    float top[kRows], offset[kRows];
    find_top(scores, top);
    clear();
    move_maxima(scores, top, offset, scale);
    weigh<true>(scores, offset, scale);
  }

  // The same for later scores.
  template <class Scores>
  FLASH_EXT_DEVICE Correction<kRows> update(Scores& scores, float scale) {
    float top[kRows], offset[kRows];
    bool unsettled = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) offset[r] = max[r] * scale;
    if (!kHasQuickTop<Scores> || __builtin_expect(unusual, false)) {
      find_top(scores, top);
      for (const float each : offset) unsettled |= is_huge(each);
    } else {
      find_top_or_zero(scores, top);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) unsettled |= outgrows(top[r], r, scale);

    Correction<kRows> correction;
    correction.needed = __any_sync(kWholeWarp, unsettled);
    if (__builtin_expect(correction.needed, false)) {
      correction = {move_maxima(scores, top, offset, scale), true};
#pragma unroll
      for (int r = 0; r < kRows; ++r) sum[r] *= correction.of_row[r];
    }
    weigh<false>(scores, offset, scale);
    return correction;
  }

  // These two need the sums of whole rows. A row that saw nothing gets a factor of 0.
  FLASH_EXT_DEVICE RowFactors<kRows> normalizers() const {
    RowFactors<kRows> factors;
#pragma unroll
    for (int r = 0; r < kRows; ++r) factors.of_row[r] = sum[r] == 0.f ? 0.f : fast_reciprocal(sum[r]);
    return factors;
  }

  // Adds a score that has no value to row r, and amends its factor.
  FLASH_EXT_DEVICE void add_sink(int r, float score, float scale, RowFactors<kRows>& factors) {
    if (score == -INFINITY) return;
    const float new_max = fmaxf(max[r], score), kept = shrink(max[r], new_max, scale);
    sum[r] = fmaf(sum[r], kept, shrink(score, new_max, scale));
    max[r] = new_max;
    factors.of_row[r] = kept * fast_reciprocal(sum[r]);
  }

 private:
  // Of this thread's columns.
  template <class Scores>
  static FLASH_EXT_DEVICE void find_top(const Scores& scores, float (&top)[kRows]) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      // Two chains, since each comparison waits for the one before it.
      float even = scores(r, 0), odd = scores(r, 1);
#pragma unroll
      for (int c = 2; c < Scores::kCols; c += 2) {
        even = fmaxf(even, scores(r, c));
        odd = fmaxf(odd, scores(r, c + 1));
      }
      top[r] = fmaxf(even, odd);
    }
  }

#if __CUDA_ARCH__ >= 900
  template <class Scores>
  static constexpr bool kHasQuickTop = Scores::kCols >= 16;
#else
  template <class Scores>
  static constexpr bool kHasQuickTop = false;
#endif

  // Positive floats are ordered as their bits are, and Hopper compares three integers at a time.
  template <class Scores>
  static FLASH_EXT_DEVICE void find_top_or_zero(const Scores& scores, float (&top)[kRows]) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      int chains[2] = {0, 0};
#pragma unroll
      for (int c = 0; c < Scores::kCols; c += 2) {
        int& chain = chains[c / 2 % 2];
        chain = __vimax3_s32(chain, __float_as_int(scores(r, c)), __float_as_int(scores(r, c + 1)));
      }
      top[r] = __int_as_float(::max(chains[0], chains[1]));
    }
  }

  FLASH_EXT_DEVICE bool outgrows(float score, int r, float scale) const {
    return (score - max[r]) * scale > kSlack;
  }

  // Each row decides by its own scores, so that its bits do not depend on its neighbours.
  template <class Scores>
  FLASH_EXT_DEVICE RowFactors<kRows> move_maxima(Scores& scores, const float (&top)[kRows],
                                                 float (&offset)[kRows], float scale) {
    RowFactors<kRows> factors;
    bool any_huge = false, any_low = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float row_top = max_across_row(top[r]);
      const bool moves = outgrows(row_top, r, scale);
      factors.of_row[r] = moves ? fast_exp2((max[r] - row_top) * scale) : 1.f;
      if (moves) max[r] = row_top;
      offset[r] = max[r] * scale;
      any_huge |= is_huge(offset[r]);
      any_low |= outgrows(0.f, r, scale);
    }
    unusual = __any_sync(kWholeWarp, any_huge | any_low);

    if (__builtin_expect(unusual && __any_sync(kWholeWarp, any_huge), false)) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const bool huge = is_huge(offset[r]);
        const float shift = huge && max[r] != -INFINITY ? max[r] : 0.f;
        if (huge) offset[r] = 0.f;
#pragma unroll
        for (int c = 0; c < Scores::kCols; ++c) scores(r, c) -= shift;
      }
    }
    return factors;
  }

  // A tile is summed by itself first. Added one by one to the sum of a million, its weights would be lost.
  template <bool kFirst, class Scores>
  FLASH_EXT_DEVICE void weigh(Scores& scores, const float (&offset)[kRows], float scale) {
    float of_tile[kRows] = {};
    scores.for_each([&](float& score, int r, int c) {
      score = fast_exp2(fmaf(score, scale, -offset[r]));
      of_tile[r] = c == 0 ? score : of_tile[r] + score;
    });
#pragma unroll
    for (int r = 0; r < kRows; ++r) sum[r] = kFirst ? of_tile[r] : sum[r] + of_tile[r];
  }
};

}  // namespace flash_ext::attention
