// How decoding divides keys among workers. A worker is a row of CTAs, one for each KV head and tile of
// queries, which go through the same keys side by side.
//
// The sequences lie end to end on a line, each as long as its cost, and every worker takes an equal share of
// the line. With a fixed number of splits, each sequence has a line and workers of its own.
#pragma once

#include "attention/model/cache.h"

namespace flash_ext::attention {

// A cost counts chunks of keys.
inline constexpr int kChunkKeys = 32;
inline constexpr int kSequenceCost = 2;  // of starting and ending one, however short
inline constexpr int kLeastShare = 4;

FLASH_EXT_HOST_DEVICE int cost_of(Range keys) {
  return kSequenceCost + (keys.empty() ? 0 : ceil_div(keys.end - keys.begin, kChunkKeys));
}

struct alignas(16) SequenceParts {
  int sequence;
  int first_worker;
  int count;
};

struct alignas(8) PartStats {
  float max;  // of the unscaled scores
  float sum;  // of the weights relative to that
};

struct Splits {
  int workers;
  int per_sequence;  // workers; 0 when they share the whole batch
  int query_tiles;   // for each KV head

  // A worker starts at most one sequence that it does not end. So with fewer workers than sequences, the
  // merge goes by worker.
  bool by_worker;

  // For the merge. All null when no sequence can have several parts.
  SequenceParts* parts;  // (batch), or (workers)
  PartStats* stats;      // (slots, heads_q, seqlen_q)
  float* values;         // (slots, heads_q, seqlen_q, v width)

  // In a shared batch a worker may leave two parts: the end of one sequence, and the start of another.
  int64_t slots() const { return per_sequence > 0 ? workers : 2 * workers; }
  FLASH_EXT_HOST_DEVICE int slot_of(int worker, bool starts_sequence) const {
    return per_sequence > 0 ? worker : 2 * worker + starts_sequence;
  }
};

// What a worker takes of one sequence.
struct Segment {
  int sequence;
  HeldKeys held;
  Range keys;
  bool starts_sequence;
  int later_parts;

  FLASH_EXT_HOST_DEVICE bool is_whole() const { return starts_sequence && later_parts == 0; }
};

// One worker's way along the line.
struct Segments {
  int64_t begin, share;
  int sequence, end_sequence;
  int64_t origin;  // where `sequence` starts

  static FLASH_EXT_HOST_DEVICE Segments of(Range sequences, int64_t cost, int worker, int workers) {
    const int64_t share = max_of<int64_t>(ceil_div<int64_t>(cost, workers), kLeastShare);
    return {worker * share, share, sequences.begin, sequences.end, 0};
  }

  static FLASH_EXT_HOST_DEVICE Segments of_split(const DecodeParams& params, const Splits& splits,
                                                 int worker) {
    const int own = worker / splits.per_sequence;
    return of({own, own + 1}, cost_of(params.held_by(own).seen), worker % splits.per_sequence,
              splits.per_sequence);
  }

  // Returns whether there was another.
  FLASH_EXT_HOST_DEVICE bool next(const DecodeParams& params, Segment& segment) {
    const int64_t end = begin + share;
    while (sequence < end_sequence && origin < end) {
      const HeldKeys held = params.held_by(sequence++);
      const int64_t from = origin;
      origin += cost_of(held.seen);
      if (origin <= begin) continue;

      const auto key_at = [&](int64_t position) {
        const int64_t chunks = clamped(position, from + kSequenceCost, origin) - from - kSequenceCost;
        return held.seen.begin + static_cast<int>(chunks) * kChunkKeys;
      };
      const int cost_left = static_cast<int>(max_of<int64_t>(origin - end, 0));
      segment = {sequence - 1, held, Range{key_at(begin), key_at(end)} & held.seen, from >= begin,
                 ceil_div(cost_left, static_cast<int>(min_of<int64_t>(share, kMaxLength)))};
      return true;
    }
    return false;
  }
};

}  // namespace flash_ext::attention
