// A warp's step of keys or values from a block of an INT4 cache. It serves the products as CachedRows does.
//
// Codes go straight to registers, and become 16-bit values there. Many lanes need each scale and offset, so
// one loads it, and the others read it through shared memory.
#pragma once

#include "attention/mma/cached_rows.cuh"
#include "int4/pairs.cuh"

namespace flash_ext::attention::mma {

// Of a block's keys, which have a scale and an offset for each channel.
template <class Config>
class ChannelCodings {
  using Share = LaneShare<Config, Cached::kKeys>;
  // An entry has what a lane needs for one product: two pairs, which are two runs of two channels.
  static constexpr int kEntries = Share::kWidth / 4, kPerLane = ceil_div(kEntries, 32);

 public:
  struct alignas(16) Entry {
    PairCoding of_pair[2];
  };
  using Storage = Entry[32 * kPerLane];

  FLASH_EXT_DEVICE void load(const uint32_t* codings, int, int width, bool wanted) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int product = 8 * i + threadIdx.x % 32 / 4;
      const int channel = Share::channel(Share::in_pair(2 * product, 0));
      load_once(low_[i], codings + channel, wanted && channel < width);
      load_once(high_[i], codings + channel + 4, wanted && channel < width);
    }
  }

  FLASH_EXT_DEVICE void share(Storage& storage, Range) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const auto of_pair = [&](int pair) -> PairCoding {
        return {halves_of(low_[i][pair], high_[i][pair], false),
                halves_of(low_[i][pair], high_[i][pair], true)};
      };
      storage[32 * i + threadIdx.x % 32] = {{of_pair(0), of_pair(1)}};
    }
  }

  static FLASH_EXT_DEVICE PairCoding at(const Storage& storage, int pair) {
    const Entry entry = storage[pair / 2 * 4 + threadIdx.x % 4];
    return entry.of_pair[pair % 2];
  }

 private:
  uint32_t low_[kPerLane][2] = {}, high_[kPerLane][2] = {};  // Those past the width stay 0.
};

// Of a step's values, which have them for each token. Lane i loads those of key i.
template <class Config>
class TokenCodings {
  static constexpr int kKeys = Config::kTiles.keys;

 public:
  struct alignas(8) OfTwoKeys {
    uint16_t scale[2], offset[2];
  };
  using Storage = OfTwoKeys[kKeys / 2];

  FLASH_EXT_DEVICE void load(const uint32_t* codings, int first_token, int, bool wanted) {
    load_once(own_, codings + first_token + threadIdx.x % kKeys, wanted);
  }

  // The values of other keys than `used` become 0, since a weight of 0 would not hide a NaN.
  FLASH_EXT_DEVICE void share(Storage& storage, Range used) const {
    const int key = threadIdx.x % 32;
    if (key >= kKeys) return;
    const uint32_t both = used.holds({key, key + 1}) ? own_[0] : 0;
    storage[key / 2].scale[key % 2] = both, storage[key / 2].offset[key % 2] = both >> 16;
  }

  // Of an even key and the next.
  static FLASH_EXT_DEVICE PairCoding at(const Storage& storage, int key) {
    const uint2 both = reinterpret_cast<const uint2&>(storage[key / 2]);
    return {both.x, both.y};
  }

 private:
  uint32_t own_[1] = {};
};

template <class Config, Cached kWhat>
class CodedRows {
  using Share = LaneShare<Config, kWhat>;
  using Codings = std::conditional_t<Share::kAreKeys, ChannelCodings<Config>, TokenCodings<Config>>;
  static constexpr int kRows = Config::kTiles.keys * Share::kLanes / 32;
  static constexpr int kPiece = Share::kPiece, kChannels = Share::kWidth / Share::kLanes;

 public:
  using Storage = typename Codings::Storage;

  FLASH_EXT_DEVICE CodedRows(const DecodeParams& params, Storage& storage)
      : storage_(storage), cache_(params.int4) {}

  // Frees the registers from the last load on. One that is not `wanted` would else keep them alive.
  FLASH_EXT_DEVICE void clear() { held_ = {}; }

  FLASH_EXT_DEVICE void load(const uint32_t* block, int first_token, bool wanted) {
    const int width = cache_.width(kWhat);
    const unsigned row_words = static_cast<unsigned>(width) / kCodesPerWord;
    const uint32_t* const codes =
        block + (cache_.codes_at(kWhat) + (first_token + Share::key(0)) * row_words +
                 Share::channel(0) / kCodesPerWord);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const uint32_t* const from = codes + uint64_t{row_words} * (Share::key(row) - Share::key(0));
#pragma unroll
      for (int i = 0; i < kChannels; i += kPiece) {
        load_once(held_.words[row][i / kPiece], from + Share::channel_step(i) / kCodesPerWord,
                  wanted && Share::channel(i) < width);
      }
    }
    held_.codings.load(block + cache_.codings_at(kWhat), first_token, width, wanted);
  }

  // `used` counts from the step's first key.
  FLASH_EXT_DEVICE void arrive(Range used) {
    __syncwarp();  // No lane still reads the step before.
    held_.codings.share(storage_, used);
    __syncwarp();
  }

  FLASH_EXT_DEVICE uint32_t along_row(int row, int pair) const {
    return decode_pair<Config::kType>(word_with(row, 2 * pair) >> pair % 4 * kCodeBits,
                                      Codings::at(storage_, pair));
  }

  FLASH_EXT_DEVICE uint32_t across_rows(int row, int i) const {
    const uint32_t halves = halves_of(word_with(row, i), word_with(row + 1, i), i % kCodesPerWord >= 4);
    return decode_pair<Config::kType>(halves >> i % 4 * kCodeBits, Codings::at(storage_, Share::key(row)));
  }

 private:
  struct Held {
    uint32_t words[kRows][kChannels / kPiece][kPiece / kCodesPerWord] = {};
    Codings codings = {};
  };

  FLASH_EXT_DEVICE uint32_t word_with(int row, int i) const {
    return held_.words[row][i / kPiece][i % kPiece / kCodesPerWord];
  }

  Storage& storage_;
  const Int4Cache& cache_;
  Held held_;
};

}  // namespace flash_ext::attention::mma
