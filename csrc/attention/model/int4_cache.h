// The memory of an INT4 KV cache. docs/int4-cache.md has the format, and reference/int4_cache.py its twin.
//
// Every block of 64 slots is rounded when it fills. Each sequence also has a row of tokens that are not
// rounded, its first and its latest, and those are read from there.
#pragma once

#include "attention/model/cache.h"

namespace flash_ext::attention {

inline constexpr int kBlockTokens = 64;
inline constexpr int kFirstTokens = 4;
inline constexpr int kLeastRecentTokens = 32;
inline constexpr int kRingTokens = kLeastRecentTokens + kBlockTokens;
inline constexpr int kCodesPerWord = 8;
inline constexpr int kStoredWidthMultiple = 32;  // so that rows of codes are whole pieces of 16 bytes

enum class Cached { kKeys, kValues };

// The slots that a row stands for. All zeros are none, and no values can lead outside the row.
struct alignas(16) ExactSlots {
  Range recent;  // It begins with a block.
  int first_end;

  // A length outside `recent` was cut back, or is that of pages which another row has filled.
  FLASH_EXT_HOST_DEVICE bool reaches(int length) const {
    return recent.begin <= length && length <= recent.end;
  }
  FLASH_EXT_HOST_DEVICE Range first() const {
    const int end = max_of(first_end, 0);
    return {end - kFirstTokens, end};
  }
  static FLASH_EXT_HOST_DEVICE int in_ring(unsigned slot) { return kFirstTokens + slot % kRingTokens; }
};

struct Int4Cache {
  uint32_t* blocks;   // (pages, blocks_per_page, heads, block_words())
  char* exact;        // (rows, heads, kFirstTokens + kRingTokens, a key and a value)
  ExactSlots* slots;  // (rows, heads). Heads agree, but so no CTA writes what another reads.
  int blocks_per_page, heads;
  HeadDims widths;  // as stored
  int element_bytes;

  FLASH_EXT_HOST_DEVICE int width(Cached what) const { return what == Cached::kKeys ? widths.qk : widths.v; }

  // A block has the codes of its keys and of its values, token by token. Then come pairs of a scale and an
  // offset, for each channel of the keys and for each token of the values. These count words.
  FLASH_EXT_HOST_DEVICE int codes_at(Cached what) const {
    return what == Cached::kKeys ? 0 : kBlockTokens / kCodesPerWord * widths.qk;
  }
  FLASH_EXT_HOST_DEVICE int codings_at(Cached what) const {
    const int after_codes = kBlockTokens / kCodesPerWord * (widths.qk + widths.v);
    return what == Cached::kKeys ? after_codes : after_codes + widths.qk * (element_bytes >> 1);
  }
  FLASH_EXT_HOST_DEVICE int block_words() const {
    return codings_at(Cached::kValues) + kBlockTokens * (element_bytes >> 1);
  }

  // A cache has fewer than 2^30 blocks.
  FLASH_EXT_HOST_DEVICE uint32_t* block_at(Place place, unsigned head) const {
    const unsigned block = place.page * blocks_per_page + static_cast<unsigned>(place.row) / kBlockTokens;
    return blocks + uint64_t{block * heads + head} * static_cast<unsigned>(block_words());
  }

  FLASH_EXT_HOST_DEVICE ExactSlots& slots_at(int row, int head) const {
    return slots[int64_t{row} * heads + head];
  }
  FLASH_EXT_HOST_DEVICE void* exact_at(Cached what, int row, int head, int token) const {
    const int64_t index = (int64_t{row} * heads + head) * (kFirstTokens + kRingTokens) + token;
    return exact + (index * (widths.qk + widths.v) + (what == Cached::kKeys ? 0 : widths.qk)) * element_bytes;
  }
};

}  // namespace flash_ext::attention
