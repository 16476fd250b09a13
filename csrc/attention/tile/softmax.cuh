// Softmax over a row that arrives one tile at a time, in base 2.
#pragma once

#include <cmath>

#include "attention/model/params.h"
#include "attention/tile/fragment.cuh"

namespace flash_ext::attention {

FLASH_EXT_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FLASH_EXT_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// score * scale - max * scale is one instruction, but it is off by the rounding of max * scale. Past this
// size that matters, and the maximum is subtracted first. An empty row's -inf counts as huge too.
FLASH_EXT_DEVICE bool is_huge(float scaled_max) { return fabsf(scaled_max) > 1024.f; }

// A sink's logit, in the units of the scores. Both passes must round it alike.
FLASH_EXT_DEVICE float sink_score(float logit, const Scale& scale) {
  return __fmul_rn(logit, fast_reciprocal(scale.natural));
}

template <int kRows>
struct RowFactors {
  float of_row[kRows];

  template <class Accumulator>
  FLASH_EXT_DEVICE void apply(Accumulator& accumulator) const {
    accumulator.for_each([&](float& x, int r, int) { x *= of_row[r]; });
  }
};

template <int kRows>
struct OnlineSoftmax {
  float max[kRows];  // of the unscaled scores so far
  float sum[kRows];  // of this thread's columns, until `finish`

  // The state before any score, for a caller that uses `update` alone.
  FLASH_EXT_DEVICE void clear() {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      max[r] = -INFINITY;
      sum[r] = 0.f;
    }
  }

  // Turns a row's first scores into weights relative to its maximum.
  template <class Scores>
  FLASH_EXT_DEVICE void start(Scores& scores, float scale) {
    advance<true>(scores, scale);
  }

  // The same for later scores. Returns the factors that bring earlier results to the new maximum.
  template <class Scores>
  FLASH_EXT_DEVICE RowFactors<kRows> update(Scores& scores, float scale) {
    return advance<false>(scores, scale);
  }

  // Returns the factors that normalize the output; 0 for a row that saw nothing.
  FLASH_EXT_DEVICE RowFactors<kRows> finish() {
    RowFactors<kRows> factors;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      sum[r] = sum_across_row(sum[r]);
      factors.of_row[r] = sum[r] == 0.f ? 0.f : fast_reciprocal(sum[r]);
    }
    return factors;
  }

  // After `finish`, adds a score that has no value to each row, and amends the factors for it.
  FLASH_EXT_DEVICE void add_sink(float score, float scale, RowFactors<kRows>& factors) {
    if (score == -INFINITY) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float new_max = fmaxf(max[r], score);
      const float shrink = fast_exp2((max[r] - new_max) * scale);
      sum[r] = fmaf(sum[r], shrink, fast_exp2((score - new_max) * scale));
      max[r] = new_max;
      factors.of_row[r] = shrink * fast_reciprocal(sum[r]);
    }
  }

  // After `finish`.
  FLASH_EXT_DEVICE RowStats stats(int r) const { return {max[r], __log2f(sum[r])}; }

 private:
  template <bool kFirst, class Scores>
  FLASH_EXT_DEVICE RowFactors<kRows> advance(Scores& scores, float scale) {
    float drop[kRows];  // old maximum - new maximum
    float offset[kRows];
    bool any_huge = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      // Two chains, since each comparison waits for the one before it.
      float even = kFirst ? scores(r, 0) : fmaxf(scores(r, 0), max[r]);
      float odd = scores(r, 1);
#pragma unroll
      for (int c = 2; c < Scores::kCols; c += 2) {
        even = fmaxf(even, scores(r, c));
        odd = fmaxf(odd, scores(r, c + 1));
      }
      const float new_max = max_across_row(fmaxf(even, odd));
      drop[r] = kFirst ? 0.f : max[r] - new_max;
      max[r] = new_max;
      offset[r] = new_max * scale;
      any_huge |= is_huge(offset[r]);
    }

    if (__builtin_expect(__any_sync(kWholeWarp, any_huge), false)) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const bool empty = max[r] == -INFINITY;
        const bool huge = is_huge(offset[r]);
        const float shift = huge && !empty ? max[r] : 0.f;
        if (huge) offset[r] = 0.f;
        if (empty) drop[r] = 0.f;
#pragma unroll
        for (int c = 0; c < Scores::kCols; ++c) scores(r, c) -= shift;
      }
    }

    RowFactors<kRows> factors;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      factors.of_row[r] = kFirst ? 0.f : fast_exp2(drop[r] * scale);
      if (!kFirst) sum[r] *= factors.of_row[r];
    }
    scores.for_each([&](float& score, int r, int c) {
      score = fast_exp2(fmaf(score, scale, -offset[r]));
      sum[r] = kFirst && c == 0 ? score : sum[r] + score;
    });
    return factors;
  }
};

}  // namespace flash_ext::attention
