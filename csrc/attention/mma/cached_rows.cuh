// A warp's step of keys or values, loaded from the cache straight into registers.
//
// A product does not care in which order it takes the channels. So a lane loads 16 adjacent bytes, as memory
// likes, and `channel` tells the queries and the output what it got.
#pragma once

#include "attention/mma/arch.cuh"
#include "attention/model/segments.h"
#include "int4/format.cuh"
#include "int4/pairs.cuh"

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

enum class Cached { kKeys, kValues };

// The scales and offsets of a step. Lane i loads those of key i, and all read them through shared memory.
template <DType kType, int kKeys, int kWidth>
class StepCodings {
 public:
  static constexpr int kGroups = kWidth / kSmallestGroup;
  struct alignas(4) Storage {
    uint16_t scale[kGroups][kKeys], offset[kGroups][kKeys];
  };

  FLASH_EXT_DEVICE StepCodings(Storage& storage, const Coding& coding, int width)
      : storage_(storage), coding_(coding), last_group_((width - 1) >> coding.group_shift) {}

  FLASH_EXT_DEVICE void load(Place place, int head) {
    const uint16_t* const scale = row_at(coding_.scale, place, head);
    const uint16_t* const offset = row_at(coding_.offset, place, head);
    for_each_group([&](int group) { scale_[group] = scale[group], offset_[group] = offset[group]; });
  }

  FLASH_EXT_DEVICE void share() {
    __syncwarp();  // No lane still reads the step before.
    for_each_group([&](int group) {
      if (threadIdx.x % 32 >= kKeys) return;
      storage_.scale[group][threadIdx.x % kKeys] = saturating_scale<kType>(scale_[group], offset_[group]);
      storage_.offset[group][threadIdx.x % kKeys] = offset_[group];
    });
    __syncwarp();
  }

  // For two codes of one key, or with `of_two_keys` for a code of this key and one of the next.
  FLASH_EXT_DEVICE PairCoding at(int key, int channel, bool of_two_keys) const {
    const int group = min(channel >> coding_.group_shift, last_group_);
    const auto read = [&](const uint16_t& entry) {
      return of_two_keys ? reinterpret_cast<const uint32_t&>(entry) : __byte_perm(entry, 0, 0x1010);
    };
    return {read(storage_.scale[group][key]), read(storage_.offset[group][key])};
  }

 private:
  template <class Visit>
  FLASH_EXT_DEVICE void for_each_group(Visit visit) {
    visit(0);
    if (last_group_ == 0) return;
#pragma unroll
    for (int group = 1; group < kGroups; ++group) {
      if (group <= last_group_) visit(group);
    }
  }

  Storage& storage_;
  const Coding& coding_;
  int last_group_;
  uint32_t scale_[kGroups], offset_[kGroups];
};

template <class Config, Cached kWhat>
class CachedRows {
  static constexpr bool kAreKeys = kWhat == Cached::kKeys;
  static constexpr bool kInt4 = kAreKeys ? Config::kInt4Keys : Config::kInt4Values;
  static constexpr int kKeys = Config::kTiles.keys;
  // The lanes that share a row, as each product's operand has them.
  static constexpr int kLanes = kAreKeys ? 4 : 8;
  static constexpr int kRows = kKeys * kLanes / 32;

 public:
  static constexpr int kWidth = round_up(kAreKeys ? Config::kDims.qk : Config::kDims.v, 8 * kLanes);

 private:
  // The channels of one load.
  static constexpr int kPiece = !kInt4                        ? 8
                                : kWidth % (32 * kLanes) == 0 ? 32
                                : kWidth % (16 * kLanes) == 0 ? 16
                                                              : 8;
  static constexpr int kPieces = kWidth / kLanes / kPiece;
  static constexpr int kPerWord = kInt4 ? 8 : 2;
  using Codings = StepCodings<Config::kType, kKeys, kWidth>;

 public:
  struct alignas(16) Storage {
    const uint16_t* rows[kKeys];
    typename Codings::Storage codings;
  };

  FLASH_EXT_DEVICE CachedRows(const DecodeParams& params, Storage& storage)
      : storage_(storage),
        tensor_(kAreKeys ? params.k : params.v),
        width_(kAreKeys ? params.problem.dims.qk : params.problem.dims.v),
        codings_(storage.codings, kAreKeys ? params.k_coding : params.v_coding, width_) {}

  // The i-th of this lane's channels.
  static FLASH_EXT_DEVICE int channel(int i) {
    const int lane = threadIdx.x % 32, across = kAreKeys ? lane % 4 : lane / 4;
    return (i / kPiece * kLanes + across) * kPiece + i % kPiece;
  }

  // The channel in one half of `along_row(row, pair)`.
  static FLASH_EXT_DEVICE int channel_in(int pair, int half) {
    return channel(kInt4 ? pair / 4 * 8 + pair % 4 + 4 * half : 2 * pair + half);
  }

  // Lane i gives the place of key i. A load that is not `wanted` reads no row.
  FLASH_EXT_DEVICE void load(Place place, int head, bool wanted) {
    __syncwarp();  // No lane still reads the last load's rows.
    if (threadIdx.x % 32 < kKeys) storage_.rows[threadIdx.x % 32] = row_at(tensor_, place, head);
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto* const words = reinterpret_cast<const uint32_t*>(storage_.rows[key(row)]);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        load_once(words_[row][piece], words + channel(0) / kPerWord + piece * kLanes * kPiece / kPerWord,
                  wanted && channel(piece * kPiece) < width_);
      }
    }
    if constexpr (kInt4) codings_.load(place, head);
  }

  // Between a load and the first read of it.
  FLASH_EXT_DEVICE void arrive() {
    if constexpr (kInt4) codings_.share();
  }

  // Two channels of one of this lane's rows, in 16 bits.
  FLASH_EXT_DEVICE uint32_t along_row(int row, int pair) const {
    if constexpr (kInt4) {
      return decode_pair<Config::kType>(word_with(row, 2 * pair) >> pair % 4 * kCodeBits,
                                        codings_.at(key(row), piece_of(2 * pair), false));
    } else {
      return word_with(row, 2 * pair);
    }
  }

  // This lane's i-th channel of an even row and of the next.
  FLASH_EXT_DEVICE uint32_t across_rows(int row, int i) const {
    const bool upper_half = i % kPerWord >= kPerWord / 2;
    const uint32_t halves =
        __byte_perm(word_with(row, i), word_with(row + 1, i), upper_half ? 0x7632 : 0x5410);
    if constexpr (kInt4) {
      return decode_pair<Config::kType>(halves >> i % 4 * kCodeBits,
                                        codings_.at(key(row), piece_of(i), true));
    } else {
      return halves;
    }
  }

 private:
  static FLASH_EXT_DEVICE int key(int row) {
    const FragmentCoords coords = FragmentCoords::of_warp(0, 0);
    return kAreKeys ? coords.row(row) : coords.col(row);
  }

  // A piece lies within one group.
  static FLASH_EXT_DEVICE int piece_of(int i) { return channel(i / kPiece * kPiece); }

  FLASH_EXT_DEVICE uint32_t word_with(int row, int i) const {
    return words_[row][i / kPiece][i % kPiece / kPerWord];
  }

  Storage& storage_;
  const HalfTensor& tensor_;
  int width_;
  Codings codings_;
  uint32_t words_[kRows][kPieces][kPiece / kPerWord] = {};  // Those past the width stay 0.
};

}  // namespace flash_ext::attention::mma
