// What CTAs leave when several of them split the keys of the same queries. Every forward kernel writes parts
// in this form, and passes/merge_splits.cu joins them.
#pragma once

#include <cstdint>

#include "common/macros.h"

namespace flash_ext::attention {

inline constexpr int kMostSplits = 256;

// Some adjacent queries of a sequence, in all heads, and where their parts are.
struct alignas(16) SplitQueries {
  int count;  // of parts; with fewer than two there is nothing to merge
  int first_part;
  int second_part;  // the later ones follow it
  int sequence;
  int origin;
  int first_query;
  int queries;

  FLASH_EXT_HOST_DEVICE int part(int index) const {
    return index == 0 ? first_part : second_part + index - 1;
  }
};

struct alignas(8) PartStats {
  float max;  // of the unscaled scores
  float sum;  // of the weights relative to that
};

// The pointers are null in a launch that splits nothing.
struct Parts {
  int heads;
  int queries;  // that a part has room for
  int record_count;
  int* records_used;  // where the device decides on the splits, it takes the place of that
  SplitQueries* records;
  PartStats* stats;  // (parts, heads, queries)
  float* values;     // (parts, heads, queries, v width), not yet divided by the sum

  // `query` counts from the part's first.
  FLASH_EXT_HOST_DEVICE int64_t row(int part, int head, int query) const {
    return (int64_t{part} * heads + head) * queries + query;
  }
};

}  // namespace flash_ext::attention
