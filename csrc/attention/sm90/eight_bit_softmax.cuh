// The softmax between two 8-bit products.
//
// A row's weights are rounded to 0 to 255, counted from the largest in their tile. So they keep their bits
// however far a tile lies below the row's maximum. The row's sum is that of the rounded weights, which keeps
// the output a mean of the values.
#pragma once

#include "attention/sm90/eight_bit_operands.cuh"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention::sm90 {

// What a consumer puts back at the end of its rows.
struct LeftOutOfCodes {
  ChannelStatistics values;
  float score_offsets[kCodeQueries];
};

class EightBitSoftmax : public OnlineSoftmax<2> {
 public:
  FLASH_EXT_DEVICE void start(EightBitScores& scores, float scale) {
    clear();
    scaled_sum_[0] = scaled_sum_[1] = 0.f;
    update(scores, scale);
  }

  // Finds how the tile's weights are to be made. `round` makes them.
  FLASH_EXT_DEVICE Correction<2> update(EightBitScores& scores, float scale) {
    constexpr float kLog2Of255 = 7.99435f;
    constexpr float kLeastSlope = 0x1p-27f;  // at which a hidden score's weight still rounds to 0
    constexpr float kRoom = 16.f;  // Only fp32 sums depend on a row's maximum, so it seldom has to move.
    Correction<2> correction;
    bool any_moves = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int top = top_of(scores, r);
      const bool sees_none = top == scores.kHidden;
      const float unit = scores.query_scales[r] * scores.key_scale;
      const float own = sees_none ? -INFINITY : top * fmaxf(unit, 0.f), of_tile = max_across_row(own);
      // A slope of 1 is far below the scores' own error. With a steeper one, rounding could upset the offset.
      scores.slopes[r] = clamped(unit * scale, kLeastSlope, 1.f);
      const float offset = __fmaf_rd(-top, scores.slopes[r], fmaf(own - of_tile, scale, kLog2Of255));
      scores.offsets[r] = sees_none ? 0.f : offset;

      const float rise = (of_tile - max[r]) * scale;  // NaN while the row has seen nothing
      const bool moves = rise > kRoom;
      const float ratio = fast_exp2(moves ? -rise : fmaxf(rise, -INFINITY));
      correction.of_row[r] = moves ? ratio : 1.f;
      sum[r] *= correction.of_row[r];
      scaled_sum_[r] *= correction.of_row[r];
      max[r] = moves ? of_tile : max[r];
      scores.worth[r] = (moves ? 1.f : ratio) * (1.f / 255);
      any_moves |= moves;
    }
    correction.needed = __any_sync(kWholeWarp, any_moves);
    return correction;
  }

  FLASH_EXT_DEVICE void round(const EightBitScores& scores, EightBitWeights& weights) {
    uint32_t totals[2] = {0, 0};
#pragma unroll
    for (int c = 0; c < scores.kCols; c += 4) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto weight = [&](int i) {
          return fast_exp2(fmaf(scores.sum(r, c + i), scores.slopes[r], scores.offsets[r]));
        };
        const uint32_t word = rounded_bytes(weight(0), weight(1), weight(2), weight(3));
        weights.words[c / 8][c % 8 / 2 + r] = word;
        totals[r] = __dp4a(word, 0x01010101u, totals[r]);
      }
    }
    const float value_scale = fmaf(scores.key_scale, 0.f, scores.value_scale);  // NaN if either is
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = scores.worth[r] == 0.f ? 0.f : scores.worth[r] * value_scale;
      sum[r] = fmaf(totals[r], scores.worth[r], sum[r]);
      scaled_sum_[r] = fmaf(totals[r], factor, scaled_sum_[r]);
      weights.factors[r] = factor * EightBitOutput::kInFactor;
    }
  }

  // Leaves the output and the maxima as 16-bit operands would have.
  FLASH_EXT_DEVICE void restore(EightBitOutput& out, const LeftOutOfCodes& left_out) {
    const FragmentCoords coords = FragmentCoords::of_warp(row_of_warp(), 0);
    float totals[2], zeros[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      totals[r] = sum_across_row(sum[r]);
      zeros[r] = ValueCodes::kZero * sum_across_row(scaled_sum_[r]);
      const float offset = max[r] == -INFINITY ? 0.f : left_out.score_offsets[coords.row(r)];
      max[r] += offset;
      sum[r] = fmaf(offset, 0.f, sum[r]);  // NaN for a query that is not finite
    }
    out.for_each([&](float& x, int r, int c) {
      const int channel = coords.col(c);
      x = fmaf(fmaf(x, out.kAtEnd, -zeros[r]), left_out.values.spread[channel],
               left_out.values.mean[channel] * totals[r]);
    });
  }

 private:
  // ptxas makes two instructions of this.
  static FLASH_EXT_DEVICE uint32_t rounded_bytes(float a, float b, float c, float d) {
    uint32_t word;
    asm("{ .reg .s32 a, b, c, d; .reg .b32 high;"
        "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
        "cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 %0, b, a, high; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
  }

  static FLASH_EXT_DEVICE int top_of(const EightBitScores& scores, int r) {
    int chains[2] = {scores.sum(r, 0), scores.sum(r, 1)};
#pragma unroll
    for (int c = 2; c < scores.kCols; c += 2)
      chains[c / 2 % 2] = __vimax3_s32(chains[c / 2 % 2], scores.sum(r, c), scores.sum(r, c + 1));
    return ::max(chains[0], chains[1]);
  }

  float scaled_sum_[2];  // as `sum`, times each tile's scale of the values
};

}  // namespace flash_ext::attention::sm90
