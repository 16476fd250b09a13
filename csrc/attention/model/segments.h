// How decoding divides keys among workers. A worker is a row of CTAs, one for each KV head and tile of
// queries, which go through the same keys side by side.
//
// The entries of the work lie end to end on a line, each as long as its cost, and every worker takes an equal
// share of the line. With a fixed number of splits, each entry has a line and workers of its own. An entry is
// a sequence of the batch or, when queries are packed, an entry of the DecodeList.
#pragma once

#include "attention/model/forward_params.h"
#include "attention/model/placement.h"

namespace flash_ext::attention {

// A few queries and their keys, which are counted from the sequence's first slot.
struct DecodeEntry {
  int sequence;
  int origin;  // of the queries
  Range queries;
  int first_slot;
  Band band;
  Range seen;  // by any of the queries
  bool wrong;  // some index of the sequence is, and so it holds no keys
};

// A cost counts chunks of keys.
inline constexpr int kChunkKeys = 32;
inline constexpr int kEntryCost = 2;  // of starting and ending one, however short
inline constexpr int kLeastShare = 4;

FLASH_EXT_HOST_DEVICE int cost_of(Range keys) {
  return kEntryCost + (keys.empty() ? 0 : ceil_div(keys.end - keys.begin, kChunkKeys));
}

FLASH_EXT_HOST_DEVICE int cost_of(const DecodeEntry& entry) {
  return entry.queries.empty() ? 0 : cost_of(entry.seen);
}

struct Workers {
  int count;
  int entries;
  int per_entry;    // workers; 0 when they share the whole line
  int query_tiles;  // for each KV head

  // A worker starts at most one entry that it does not end, and that is its last. So with fewer workers than
  // entries, the merge has a record for each worker.
  bool records_by_worker;

  // On a shared line a worker may leave two parts: the end of one entry, and the start of another.
  int64_t parts() const { return per_entry > 0 ? count : 2 * count; }
  FLASH_EXT_HOST_DEVICE int part_of(int worker, bool starts_entry) const {
    return per_entry == 0 && starts_entry ? count + worker : worker;
  }
};

struct DecodeParams : ForwardParams {
  Workers workers;
  DecodeList list;

  FLASH_EXT_HOST_DEVICE DecodeEntry entry(int index) const {
    DecodeEntry found = list.entries != nullptr ? listed(list.entries[index]) : whole_sequence(index);
    found.seen =
        found.queries.empty() ? Range{0, 0} : found.band.seen_by_any(found.queries) & key_hull(found);
    return found;
  }

 private:
  FLASH_EXT_HOST_DEVICE DecodeEntry whole_sequence(int sequence) const {
    const int queries = problem.seqlen_q();
    const auto [held, wrong] = cache.slots_of(sequence, queries);
    const Band band = options.window.band(queries, held.end - held.begin);
    return {sequence, sequence, {0, queries}, held.begin, band, {0, 0}, wrong.exists()};
  }

  FLASH_EXT_HOST_DEVICE DecodeEntry listed(const BlockPlace& place) const {
    const Range queries{place.first_row, min_of(place.first_row + list.run_queries, place.band.rows)};
    return {place.sequence, place.row_origin,     queries, place.col_origin, place.band,
            {0, 0},         place.band.is_wrong()};
  }

  FLASH_EXT_HOST_DEVICE Range key_hull(const DecodeEntry& entry) const {
    if (options.key_ranges.data == nullptr) return {0, kMaxLength};
    Range hull = Range::none();
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int query = entry.queries.begin; query < entry.queries.end; ++query) {
      const Range own = options.key_ranges.of(entry.origin, query);
      if (!own.empty()) hull = {min_of(hull.begin, own.begin), max_of(hull.end, own.end)};
    }
    return hull;
  }
};

// What a worker takes of one entry.
struct Segment : DecodeEntry {
  int index;  // of the entry; negative past the worker's last segment
  Range keys;
  bool starts_entry;
  int later_parts;

  FLASH_EXT_HOST_DEVICE bool exists() const { return index >= 0; }
  FLASH_EXT_HOST_DEVICE bool is_whole() const { return starts_entry && later_parts == 0; }
};

// One worker's way along the line.
struct Segments {
  int64_t begin, share;
  int index, end_index;  // of entries
  int64_t origin;        // where entry `index` starts

  static FLASH_EXT_HOST_DEVICE Segments of(Range entries, int64_t cost, int worker, int workers) {
    const int64_t share = max_of<int64_t>(ceil_div<int64_t>(cost, workers), kLeastShare);
    return {worker * share, share, entries.begin, entries.end, 0};
  }

  static FLASH_EXT_HOST_DEVICE Segments of_split(const DecodeParams& params, int worker) {
    const int splits = params.workers.per_entry, own = worker / splits;
    return of({own, own + 1}, cost_of(params.entry(own)), worker % splits, splits);
  }

  FLASH_EXT_HOST_DEVICE void next(const DecodeParams& params, Segment& segment) {
    const int64_t end = begin + share;
    while (index < end_index && origin < end) {
      const DecodeEntry entry = params.entry(index++);
      const int64_t from = origin;
      origin += cost_of(entry);
      if (origin <= max_of(begin, from)) continue;

      const auto key_at = [&](int64_t position) {
        const int64_t chunks = clamped(position, from + kEntryCost, origin) - from - kEntryCost;
        return entry.seen.begin + static_cast<int>(chunks) * kChunkKeys;
      };
      const int cost_left = static_cast<int>(max_of<int64_t>(origin - end, 0));
      segment = {entry, index - 1, Range{key_at(begin), key_at(end)} & entry.seen, from >= begin,
                 ceil_div(cost_left, static_cast<int>(min_of<int64_t>(share, kMaxLength)))};
      return;
    }
    segment.index = -1;
  }
};

}  // namespace flash_ext::attention
