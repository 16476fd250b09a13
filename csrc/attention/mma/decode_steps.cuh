// Where a decoding warp finds its steps of keys and values. Each kind of steps has:
//
//   locate                  where a step lies. It may wait for memory, and so is called a step early.
//   load_keys, load_values  start to bring that step into `keys` and `values`
#pragma once

#include "attention/mma/coded_rows.cuh"

namespace flash_ext::attention::mma {

FLASH_EXT_DEVICE int warps_of_cta() { return blockDim.x / 32; }

FLASH_EXT_DEVICE Place place_of_key(const DecodeParams& params, const Segment& segment, int key) {
  const Pages& pages = params.cache.pages;
  const auto [entry, row] = pages.find(segment.sequence, segment.first_slot + key);
  // With a plain `?:`, writing the other value would wait for all loads in flight.
  uint32_t page[] = {static_cast<uint32_t>(segment.sequence)};
  load_once(page, pages.table + entry, pages.table != nullptr);
  return {static_cast<int>(page[0]), row};
}

// Past the end the last key repeats, so unused slots are never read.
template <int kKeys>
FLASH_EXT_DEVICE int key_of_lane(int first_key, Range range) {
  return min(first_key + static_cast<int>(threadIdx.x % kKeys), range.end - 1);
}

template <int kStepKeys, class Keys, class Values>
struct Steps {
  static constexpr int kKeys = kStepKeys;
  struct Storage {
    typename Keys::Storage keys;
    typename Values::Storage values;
  };

  const DecodeParams& params;
  Keys keys;
  Values values;

  FLASH_EXT_DEVICE Steps(const DecodeParams& params, Storage& storage)
      : params(params), keys(params, storage.keys), values(params, storage.values) {}

  // From one of a warp's steps to its next.
  static FLASH_EXT_DEVICE int round() { return kKeys * warps_of_cta(); }
};

template <class Config, int kKeys>
using HalfSteps =
    Steps<kKeys, CachedRows<Config, Cached::kKeys, kKeys>, CachedRows<Config, Cached::kValues, kKeys>>;

// Of a 16-bit cache. A lane locates its own key.
template <class Config, class Base = HalfSteps<Config, Config::kTiles.keys>>
struct PagedSteps : Base {
  using Base::Base, Base::params;

  static FLASH_EXT_DEVICE int first_key(const Segment&, Range range) { return range.begin; }
  FLASH_EXT_DEVICE void clear() {}

  FLASH_EXT_DEVICE Place locate(const Segment& segment, int first_key, Range range) const {
    return place_of_key(params, segment, key_of_lane<Base::kKeys>(first_key, range));
  }
  FLASH_EXT_DEVICE void load_keys(Place place, int head, bool wanted) {
    this->keys.load(row_at(params.k, place, head), wanted);
  }
  FLASH_EXT_DEVICE void load_values(Place place, int head, bool wanted) {
    this->values.load(row_at(params.v, place, head), wanted);
  }
};

// Of the blocks of an INT4 cache. A step lies within a block, so the first may start before its range.
template <class Config, class Base = Steps<Config::kTiles.keys, CodedRows<Config, Cached::kKeys>,
                                           CodedRows<Config, Cached::kValues>>>
struct CodedSteps : Base {
  using Base::Base, Base::params, Base::kKeys;

  static FLASH_EXT_DEVICE int first_key(const Segment& segment, Range range) {
    return range.begin - (segment.first_slot + range.begin) % kKeys;
  }
  FLASH_EXT_DEVICE void clear() { this->keys.clear(), this->values.clear(); }

  FLASH_EXT_DEVICE Place locate(const Segment& segment, int first_key, Range range) const {
    return place_of_key(params, segment, min(first_key, range.end - 1));
  }
  FLASH_EXT_DEVICE void load_keys(Place place, int head, bool wanted) {
    this->keys.load(params.int4.block_at(place, head), first_token(place), wanted);
  }
  FLASH_EXT_DEVICE void load_values(Place place, int head, bool wanted) {
    this->values.load(params.int4.block_at(place, head), first_token(place), wanted);
  }

 private:
  // Of the step, within its block.
  static FLASH_EXT_DEVICE unsigned first_token(Place place) { return place.row & (kBlockTokens - kKeys); }
};

// The keys of a sequence that are not read from its blocks: [0, first_end), and all from `recent_begin` on.
struct ExactKeys {
  int row;
  int first_end, recent_begin;
  int first_token;  // of the row, that holds key 0
  int new_begin;    // From here on they are the call's own tokens.

  static FLASH_EXT_DEVICE ExactKeys of(const DecodeParams& params, const Segment& segment, int head) {
    if (segment.keys.empty()) return {0, 0, 0, 0, 0};
    const int start = segment.first_slot, row = params.cache.row_of(segment.sequence);
    const int length = start + segment.band.cols - params.cache.new_tokens(segment.band.rows);
    const ExactSlots slots = params.int4.slots_at(row, head);
    const Range first = slots.first();
    const int first_end = first.begin <= start ? max(min(first.end, length), start) : start;
    const int recent_begin = slots.reaches(length) ? slots.recent.begin : length;
    return {row, first_end - start, max(recent_begin, first_end) - start, start - first.begin,
            length - start};
  }
};

// Of those keys.
template <class Config, class Base = HalfSteps<Config, 16>>
struct ExactSteps : Base {
  using Base::params;
  struct Where {
    const uint16_t *key, *value;
  };

  const ExactKeys& exact;
  int kv_head;

  FLASH_EXT_DEVICE ExactSteps(const DecodeParams& params, typename Base::Storage& storage,
                              const ExactKeys& exact, int kv_head)
      : Base(params, storage), exact(exact), kv_head(kv_head) {}

  FLASH_EXT_DEVICE Where locate(const Segment& segment, int first_key, Range range) const {
    const int key = key_of_lane<Base::kKeys>(first_key, range);
    if (const int token = key - exact.new_begin; token >= 0)
      return {params.k.at(segment.origin, kv_head, token), params.v.at(segment.origin, kv_head, token)};
    const int token =
        key < exact.first_end ? exact.first_token + key : ExactSlots::in_ring(segment.first_slot + key);
    const auto at = [&](Cached what) {
      return static_cast<const uint16_t*>(params.int4.exact_at(what, exact.row, kv_head, token));
    };
    return {at(Cached::kKeys), at(Cached::kValues)};
  }
  FLASH_EXT_DEVICE void load_keys(Where where, int, bool wanted) { this->keys.load(where.key, wanted); }
  FLASH_EXT_DEVICE void load_values(Where where, int, bool wanted) { this->values.load(where.value, wanted); }
};

}  // namespace flash_ext::attention::mma
