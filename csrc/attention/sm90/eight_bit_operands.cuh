// What a consumer of the forward kernel computes with when Q, K and V are 8-bit integers
// (model/eight_bit_codes.h). Each type stands in for its 16-bit counterpart, under the same function names.
// Both products are exact, and each tile's P V is scaled and added to the output in fp32.
#pragma once

#include <climits>

#include "attention/model/eight_bit_codes.h"
#include "attention/sm90/roles.cuh"
#include "attention/sm90/tma.cuh"
#include "attention/tile/mask.cuh"

namespace flash_ext::attention::sm90 {

template <class Codes>
struct alignas(1024) SharedCodes : Codes {
  static constexpr int kBytes = sizeof(Codes);
};

// Of each 32 codes along the rows. A descriptor knows only bytes, so those of 16-bit tiles do.
template <int kRows>
FLASH_EXT_DEVICE auto descriptors_of(const CodeRows<kRows>& rows) {
  using SameBytes = SharedTile<DType::kFloat16, kRows, 64>;
  return slices_of<gmma::Major::K>(reinterpret_cast<const SameBytes&>(rows));
}

// The result of a product, in the order of an Accumulator<128>.
class IntegerSums {
 public:
  FLASH_EXT_DEVICE float bits(int r, int c) const {
    return __uint_as_float(words_[c / 2 * 4 + r * 2 + c % 2]);
  }

  template <class Op, class... Operands>
  FLASH_EXT_DEVICE void issue(bool accumulate, Operands... operands) {
    issue_on<Op>(std::make_index_sequence<kCount>{}, accumulate, operands...);
  }

  template <int kNewer>
  FLASH_EXT_DEVICE void wait() {
    cute::warpgroup_wait<kNewer>();
#pragma unroll
    for (uint32_t& word : words_) cute::warpgroup_fence_operand(word);
  }

 private:
  template <class Op, size_t... kIndex, class... Operands>
  FLASH_EXT_DEVICE void issue_on(std::index_sequence<kIndex...>, bool accumulate, Operands... operands) {
    Op::fma(operands..., words_[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }

  static constexpr int kCount = 64;
  uint32_t words_[kCount];
};

// The fragment holds the bits of integers, which masks can replace as they do floats.
struct EightBitScores : Accumulator<kCodeKeys> {
  static constexpr int kHidden = INT_MIN;

  IntegerSums sums;
  float query_scales[2], key_scale, value_scale;
  // The softmax leaves these for each of this thread's rows. log2 of a weight is sum * slope + offset, and
  // `worth` is what a weight of 1 counts for in its row.
  float slopes[2], offsets[2], worth[2];

  FLASH_EXT_DEVICE int sum(int r, int c) const { return __float_as_int((*this)(r, c)); }
};

struct EightBitWeights {
  uint32_t words[kCodeKeys / 32][4];
  float factors[2];  // for each row's sums of weights times codes
};

// A sum of unsigned P V is below 2^23, so its bits are also a subnormal float: the sum times 2^-149. That
// spares it a conversion. Its factor makes up for most of the difference, and the end of the row for the
// rest.
struct EightBitOutput : Accumulator<kCodeChannels> {
  static constexpr float kInFactor = 0x1p80f, kAtEnd = 0x1p69f;

  IntegerSums of_tile;
  float factors[2];
};

FLASH_EXT_DEVICE void start_product(EightBitScores& scores, const QueryCodes& queries,
                                    const KeyAndValueCodes& tile) {
  cute::warpgroup_arrive();
  const auto left = descriptors_of(queries);
  const auto right = descriptors_of(tile.keys);
#pragma unroll
  for (int slice = 0; slice < kCodeChannels / 32; ++slice)
    scores.sums.issue<gmma::MMA_64x128x32_S32S8S8_SS_TN>(slice > 0, left[slice], right[slice]);
  cute::warpgroup_commit_batch();

  const FragmentCoords coords = FragmentCoords::of_warp(row_of_warp(), 0);
  scores.key_scale = tile.keys.scales[coords.first_col / 2];
  scores.value_scale = tile.keys.scale_of_values;
#pragma unroll
  for (int r = 0; r < 2; ++r) scores.query_scales[r] = queries.scales[coords.row(r)];
}

template <int kNewer>
FLASH_EXT_DEVICE void wait_for(EightBitScores& scores) {
  scores.sums.wait<kNewer>();
  scores.for_each([&](float& x, int r, int c) { x = scores.sums.bits(r, c); });
}

FLASH_EXT_DEVICE void apply_masks(EightBitScores& scores, const ScoreTile<true>& tile) {
  apply_masks(scores, tile, __int_as_float(EightBitScores::kHidden));
}

FLASH_EXT_DEVICE void pin(EightBitWeights& weights) {
#pragma unroll
  for (int i = 0; i < kCodeKeys / 8; ++i) cute::warpgroup_fence_operand(weights.words[i / 4][i % 4]);
}

FLASH_EXT_DEVICE void start_accumulation(EightBitOutput& out, EightBitWeights& weights,
                                         const ValueCodes& values) {
  pin(weights);
  cute::warpgroup_arrive();
  const auto right = descriptors_of(values);
#pragma unroll
  for (int slice = 0; slice < kCodeKeys / 32; ++slice) {
    const auto [a, b, c, d] = weights.words[slice];
    out.of_tile.issue<gmma::MMA_64x128x32_S32U8U8_RS_TN>(slice > 0, a, b, c, d, right[slice]);
  }
  cute::warpgroup_commit_batch();
#pragma unroll
  for (int r = 0; r < 2; ++r) out.factors[r] = weights.factors[r];
}

template <int kNewer>
FLASH_EXT_DEVICE void wait_for(EightBitOutput& out) {
  out.of_tile.wait<kNewer>();
  out.for_each([&](float& x, int r, int c) { x = fmaf(out.of_tile.bits(r, c), out.factors[r], x); });
}

}  // namespace flash_ext::attention::sm90
