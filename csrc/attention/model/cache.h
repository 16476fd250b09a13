// A KV cache, and which of its slots a sequence uses.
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

  FLASH_EXT_HOST_DEVICE Place place_of(int sequence, int slot) const {
    const Slot found = find(sequence, slot);
    return {table != nullptr ? table[found.entry] : sequence, found.row};
  }

  FLASH_EXT_HOST_DEVICE int page_size() const { return static_cast<int>(size.value()); }
  FLASH_EXT_HOST_DEVICE int column_of(int slot) const { return static_cast<int>(size.divide(slot).quotient); }
  FLASH_EXT_HOST_DEVICE const int* row_of(int sequence) const { return table + int64_t{sequence} * columns; }
  FLASH_EXT_HOST_DEVICE bool has(int page) const {
    return static_cast<unsigned>(page) < static_cast<unsigned>(count);
  }

#ifdef __CUDACC__
  // The threads of a CTA share the table's entries under some slots, and call visit(column, page) for each.
  // kAtOnce of a thread's loads wait together.
  template <int kAtOnce, class Visit>
  FLASH_EXT_DEVICE void for_each(int sequence, Range slots, Visit visit) const {
    if (slots.empty()) return;
    const int* const row = row_of(sequence);
    const int last = column_of(slots.end - 1);
#pragma unroll 1
    for (int first = column_of(slots.begin); first <= last; first += kAtOnce * blockDim.x) {
      const auto column = [&](int i) -> int { return first + i * blockDim.x + threadIdx.x; };
      int pages[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) pages[i] = row[min_of(column(i), last)];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (column(i) <= last) visit(column(i), pages[i]);
      }
    }
  }
#endif
};

// No index is negative, and unsigned products take half the instructions.
FLASH_EXT_HOST_DEVICE const uint16_t* row_at(const HalfTensor& tensor, Place place, unsigned head) {
  const auto times = [](unsigned index, int64_t stride) { return index * static_cast<uint64_t>(stride); };
  return tensor.data + (times(head, tensor.head_stride) + times(place.page, tensor.batch_stride) +
                        times(place.row, tensor.row_stride));
}

// The user's indices, which may be anything.
struct CacheIndices {
  Pages pages;
  int capacity;
  const int* lengths = nullptr;  // before the append; without them every sequence is full
  const int* starts = nullptr;
  int appended = 0;
  IndexReporter reporter = {};
  bool appends_queries = false;  // a token for each of a sequence's queries, in the place of `appended`
  const int* rows = nullptr;     // of an INT4 cache's exact tokens; without them sequence b has row b
  int row_count = 0;

  struct Slots {
    Range held;  // after the append; none if an index is wrong
    WrongIndex wrong;
  };

  FLASH_EXT_HOST_DEVICE int new_tokens(int queries) const { return appends_queries ? queries : appended; }

  FLASH_EXT_HOST_DEVICE int row_of(int sequence) const { return rows != nullptr ? rows[sequence] : sequence; }

  FLASH_EXT_HOST_DEVICE bool has_room(int length, int tokens) const {
    return length >= 0 && length <= capacity - tokens;
  }

  // FlashAttention's callers fill a paged batch with sequences that hold nothing even after the append.
  FLASH_EXT_HOST_DEVICE bool is_padding(int length, int tokens) const {
    return length < 0 && length == -tokens && pages.table != nullptr &&
           reporter.caller == Caller::kFlashKvcache;
  }

  FLASH_EXT_HOST_DEVICE Slots slots_of(int sequence, int queries) const {
    const int tokens = new_tokens(queries);
    const int length = lengths != nullptr ? lengths[sequence] : capacity;
    const int start = starts != nullptr ? starts[sequence] : 0;
    if (is_padding(length, tokens)) return {{0, 0}, {IndexKind::kNone, {}, 0, 0, 0}};
    if (!has_room(length, tokens))
      return {{0, 0}, {IndexKind::kLength, {}, sequence, length, capacity - tokens}};
    const int end = length + tokens;
    if (start < 0 || start > end) return {{0, 0}, {IndexKind::kStart, {}, sequence, start, end}};
    if (rows != nullptr && static_cast<unsigned>(rows[sequence]) >= static_cast<unsigned>(row_count))
      return {{0, 0}, {IndexKind::kRow, {}, sequence, rows[sequence], row_count - 1}};
    return {{start, end}, {IndexKind::kNone, {}, 0, 0, 0}};
  }

  // The slots that need a page: those that are appended to, and the older ones that some query sees.
  FLASH_EXT_HOST_DEVICE Range slots_in_use(int sequence, int queries, int window_left) const {
    const Range held = slots_of(sequence, queries).held;
    const Band band = Band::of_window(queries, held.end - held.begin, window_left, -1);
    const int first_seen = queries > 0 ? held.begin + band.seen_by(0).begin : held.end;
    return {max_of(min_of(first_seen, held.end - new_tokens(queries)), 0), held.end};
  }

#ifdef __CUDACC__
  FLASH_EXT_DEVICE void report_page(int sequence, int column) const {
    reporter.report({IndexKind::kPage, {}, sequence, pages.row_of(sequence)[column], column});
  }
#endif
};

}  // namespace flash_ext::attention
