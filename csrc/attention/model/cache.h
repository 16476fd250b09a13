// A KV cache, and which of its slots a sequence uses. Its indices are the user's, and may be anything.
#pragma once

#include "attention/model/params.h"
#include "common/rows.h"

namespace flash_ext::attention {

struct Place {
  int page;
  int row;
};

// Without a table, each sequence has one page of its own.
struct Pages {
  const int* table;
  int columns;
  int count;
  Divisor size;

  struct Slot {
    int64_t entry;  // of the table
    int row;
  };

  // For a slot within the capacity.
  FLASH_EXT_HOST_DEVICE Slot find(int sequence, int slot) const {
    const Divisor::Result parts = size.divide(slot);
    return {int64_t{sequence} * columns + parts.quotient, static_cast<int>(parts.remainder)};
  }

  FLASH_EXT_HOST_DEVICE Place nearest(Place place) const {
    return {clamped(place.page, 0, count - 1), place.row};
  }
};

// A channel's group is its index shifted right, and no head is wider than one group of this shift.
inline constexpr int kWholeHeadShift = 8;
inline constexpr int kSmallestGroup = 32;

// What turns INT4 codes into values.
struct Coding {
  HalfTensor scale, offset;  // a channel for each group
  int group_shift;

  FLASH_EXT_HOST_DEVICE bool exists() const { return scale.data != nullptr; }
};

// A sequence's keys, which are counted from its first slot.
struct HeldKeys {
  int first_slot;
  Band band;
  Range seen;  // by any query
};

// The origins of `k` and `v` are pages, and the problem's key length is the capacity. Where they hold INT4
// codes, an element is four of those.
struct DecodeParams : ForwardParams {
  int64_t window_left, window_right;
  Pages pages;
  const int* lengths = nullptr;  // before the append; without them every sequence is full
  const int* starts = nullptr;
  int appended = 0;
  Coding k_coding = {}, v_coding = {};

  FLASH_EXT_HOST_DEVICE HeldKeys held_by(int sequence) const {
    const int queries = problem.seqlen_q(), capacity = problem.seqlen_k();
    const int end =
        lengths != nullptr ? clamped(lengths[sequence], -appended, capacity - appended) + appended : capacity;
    const int start = starts != nullptr ? clamped(starts[sequence], 0, end) : 0;
    const Band band = Band::of_window(queries, end - start, window_left, window_right);
    return {start, band, band.seen_by_any({0, queries}) & hull_of_key_ranges(sequence)};
  }

 private:
  FLASH_EXT_HOST_DEVICE Range hull_of_key_ranges(int sequence) const {
    if (options.key_ranges.data == nullptr) return {0, kMaxLength};
    Range hull = Range::none();
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int query = 0; query < problem.seqlen_q(); ++query) {
      const Range own = options.key_ranges.of(sequence, query);
      if (!own.empty()) hull = {min_of(hull.begin, own.begin), max_of(hull.end, own.end)};
    }
    return hull;
  }
};

}  // namespace flash_ext::attention
