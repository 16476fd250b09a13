// Which weights dropout keeps. flash_ext/reference/dropout.py defines the pattern: one Philox call gives a
// byte for each of four queries by four keys, the four being a thread's columns in a run of 16.
#pragma once

#include "attention/tile/score_tile.cuh"
#include "common/philox.h"

namespace flash_ext::attention {

template <int kHeight, int kWidth>
class KeptWeights {
 public:
  // A thread holds two of a call's four rows, and the thread of the next row holds the others. So they make
  // the calls for alternate runs of columns, and swap halves.
  template <class ScoreTile>
  FLASH_EXT_DEVICE void draw(const ScoreTile& tile) {
    const uint32_t lane = threadIdx.x % 32;
    const bool odd = lane & 4;
    const int2 words = *reinterpret_cast<const int2*>(tile.options.dropout.seed);
    const uint64_t seed =
        uint64_t{static_cast<uint32_t>(uniform(words.y))} << 32 | static_cast<uint32_t>(uniform(words.x));
#pragma unroll
    for (int r = 0; r < kHeight / 8; r += 2) {
      PhiloxWords by_row{{0, 0, 0, 0}};
#pragma unroll
      for (int run = 0; run < kRuns; run += 2) {
        const uint32_t rows = tile.warp_row / 4 + 2 * r + lane / 8;
        const uint32_t cols = tile.col / 4 + 4 * (run + odd) + lane % 4;
        const PhiloxWords counter = {
            ScoreTile::kRowsAreQueries ? cols : rows, ScoreTile::kRowsAreQueries ? rows : cols,
            static_cast<uint32_t>(tile.head), static_cast<uint32_t>(tile.block.sequence)};
        const PhiloxWords kept = compare(philox(counter, seed), tile.options.dropout);
#pragma unroll
        for (int i = 0; i < 4; ++i) by_row.words[i] |= kept.words[i] >> run;
      }
      if constexpr (!ScoreTile::kRowsAreQueries) by_row = transposed(by_row);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t even_row = by_row.words[2 * half] >> odd, odd_row = by_row.words[2 * half + 1] >> odd;
        flags_[r + half] =
            (odd ? odd_row : even_row) | __shfl_xor_sync(kWholeWarp, odd ? even_row : odd_row, 4);
      }
    }
  }

  // Both clear what is dropped. Dropout::scale is left to the caller.
  FLASH_EXT_DEVICE void apply(Fragment<kHeight, kWidth>& values) const {
    values.for_each([&](float& x, int r, int c) {
      x = __uint_as_float(__float_as_uint(x) & spread(flags_[r] << (c / 4), 0x1111 * (c % 4)));
    });
  }

  template <DType kType>
  FLASH_EXT_DEVICE void apply(PackedFragment<kType, kHeight, kWidth>& values) const {
#pragma unroll
    for (int r = 0; r < kHeight / 8; ++r) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        values.blocks[r / 2][run][r % 2] &= spread(flags_[r] << run, 0x1100);
        values.blocks[r / 2][run][2 + r % 2] &= spread(flags_[r] << run, 0x3322);
      }
    }
  }

 private:
  static constexpr int kRuns = kWidth / 16;
  static_assert(kRuns <= 8);

  // Sets the top bit of each byte whose low seven bits reach the threshold, and clears all others.
  static FLASH_EXT_DEVICE PhiloxWords compare(PhiloxWords bytes, const Dropout& dropout) {
    constexpr uint32_t kEachByte = 0x01010101, kLowBits = 0x7f7f7f7f;
    // It is independent of any one word, and so of each weight's own bits.
    const uint32_t choice = bytes.words[0] ^ bytes.words[1] ^ bytes.words[2];
    const uint32_t for_lower = (128 - dropout.threshold) * kEachByte;
    const uint32_t addend = choice < dropout.higher_chance ? for_lower - kEachByte : for_lower;
#pragma unroll
    for (uint32_t& word : bytes.words) word = ((word & kLowBits) + addend) & ~kLowBits;
    return bytes;
  }

  // Fills each byte with the top bit of the byte that its digit of `sources` names.
  static FLASH_EXT_DEVICE uint32_t spread(uint32_t flags, uint32_t sources) {
    uint32_t result;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(flags), "r"(sources | 0x8888));
    return result;
  }

  static FLASH_EXT_DEVICE PhiloxWords transposed(const PhiloxWords& bytes) {
    const auto [a, b, c, d] = bytes.words;
    const uint32_t ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
    const uint32_t cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
    return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
            __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
  }

  // For each row: a byte for each of the thread's columns in a run, with a bit for each run from the top.
  uint32_t flags_[kHeight / 8];
};

// Rounds softmax weights for the next product, less those that dropout takes.
template <Tier kTier, DType kType, int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void pack_weights(PackedFragment<kType, kHeight, kWidth>& rounded,
                                   const Fragment<kHeight, kWidth>& weights, const ScoreTile& tile) {
  rounded.pack(weights);
  if (kTier == Tier::kGeneral && tile.options.dropout.seed != nullptr) {
    KeptWeights<kHeight, kWidth> kept;
    kept.draw(tile);
    kept.apply(rounded);
  }
}

}  // namespace flash_ext::attention
