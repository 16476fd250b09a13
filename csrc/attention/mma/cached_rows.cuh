// A warp's step of keys or values, loaded from the cache straight into registers.
//
// A product does not care in which order it takes the channels. So a lane loads 16 adjacent bytes, as memory
// likes, and `channel` tells the queries and the output what it got.
#pragma once

#include "attention/mma/arch.cuh"
#include "attention/model/segments.h"

namespace flash_ext::attention::mma {

// Marked to leave the caches first, as nothing reads it again. Keeps the old words unless `wanted`.
template <int kWords>
FLASH_EXT_DEVICE void load_once(uint32_t (&words)[kWords], const void* from, bool wanted) {
  if constexpr (kWords == 4) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cs.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(from), "r"(int{wanted}));
  } else if constexpr (kWords == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.cs.L2::128B.v2.u32 {%0,%1}, [%2];}"
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(from), "r"(int{wanted}));
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cs.L2::128B.u32 %0, [%1];}"
                 : "+r"(words[0])
                 : "l"(from), "r"(int{wanted}));
  }
}

// Which keys and channels of a step are this lane's. In an INT4 cache the codes decide that, and its 16-bit
// tokens follow them.
template <class Config, Cached kWhat>
struct LaneShare {
  static constexpr bool kAreKeys = kWhat == Cached::kKeys;
  // The lanes that share a row, as each product's operand has them.
  static constexpr int kLanes = kAreKeys ? 4 : 8;
  static constexpr int kWidth = round_up(kAreKeys ? Config::kDims.qk : Config::kDims.v, 8 * kLanes);
  // A lane's adjacent channels.
  static constexpr int kPiece = !Config::kInt4                ? 8
                                : kWidth % (32 * kLanes) == 0 ? 32
                                : kWidth % (16 * kLanes) == 0 ? 16
                                                              : 8;

  // The i-th of this lane's channels.
  static FLASH_EXT_DEVICE int channel(int i) {
    const int lane = threadIdx.x % 32, across = kAreKeys ? lane % 4 : lane / 4;
    return across * kPiece + channel_step(i);
  }
  static constexpr FLASH_EXT_DEVICE int channel_step(int i) {
    return i / kPiece * kLanes * kPiece + i % kPiece;
  }

  // The i that is in one half of `along_row(row, pair)`. A pair of codes lies 16 bits apart.
  static constexpr FLASH_EXT_DEVICE int in_pair(int pair, int half) {
    return Config::kInt4 ? pair / 4 * 8 + pair % 4 + 4 * half : 2 * pair + half;
  }

  static FLASH_EXT_DEVICE int key(int row) {
    const FragmentCoords coords = FragmentCoords::of_warp(0, 0);
    return kAreKeys ? coords.row(row) : coords.col(row);
  }
};

// The upper or the lower halves of two words.
FLASH_EXT_DEVICE uint32_t halves_of(uint32_t first, uint32_t second, bool upper) {
  return __byte_perm(first, second, upper ? 0x7632 : 0x5410);
}

// Of kKeys tokens in 16 bits, which may lie anywhere.
template <class Config, Cached kWhat, int kKeys>
class CachedRows {
  using Share = LaneShare<Config, kWhat>;
  static constexpr int kRows = kKeys * Share::kLanes / 32, kChannels = Share::kWidth / Share::kLanes;

 public:
  struct alignas(16) Storage {
    const uint16_t* rows[kKeys];
  };

  FLASH_EXT_DEVICE CachedRows(const DecodeParams& params, Storage& storage)
      : storage_(storage), width_(Share::kAreKeys ? params.problem.dims.qk : params.problem.dims.v) {}

  // Lane i gives the row of key i. A load that is not `wanted` reads none.
  FLASH_EXT_DEVICE void load(const uint16_t* own_row, bool wanted) {
    __syncwarp();  // No lane still reads the last load's rows.
    if (threadIdx.x % 32 < kKeys) storage_.rows[threadIdx.x % 32] = own_row;
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const uint16_t* const from = storage_.rows[Share::key(row)] + Share::channel(0);
#pragma unroll
      for (int i = 0; i < kChannels; i += 8)
        load_once(words_[row][i / 8], from + Share::channel_step(i), wanted && Share::channel(i) < width_);
    }
  }

  // Between a load and the first read of it. These rows need nothing.
  FLASH_EXT_DEVICE void arrive(Range) {}

  // Two channels of one of this lane's rows.
  FLASH_EXT_DEVICE uint32_t along_row(int row, int pair) const {
    const int low = Share::in_pair(pair, 0), high = Share::in_pair(pair, 1);
    if (high == low + 1) return word_with(row, low);
    return halves_of(word_with(row, low), word_with(row, high), low % 2);
  }

  // This lane's i-th channel of an even row and of the next.
  FLASH_EXT_DEVICE uint32_t across_rows(int row, int i) const {
    return halves_of(word_with(row, i), word_with(row + 1, i), i % 2);
  }

 private:
  FLASH_EXT_DEVICE uint32_t word_with(int row, int i) const { return words_[row][i / 8][i % 8 / 2]; }

  Storage& storage_;
  int width_;
  uint32_t words_[kRows][kChannels / 8][4] = {};  // Those past the width stay 0.
};

}  // namespace flash_ext::attention::mma
