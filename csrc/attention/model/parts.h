// What CTAs leave when several of them split the keys of the same queries. Every forward kernel writes parts
// in this form, and passes/merge_splits.cu joins them.
#pragma once

#include <cstdint>

#include "common/macros.h"

namespace flash_ext::attention {

inline constexpr int kMostSplits = 256;

// The merge's record of some adjacent queries of a sequence. Each split leaves a part, with a line for each
// of those queries.
struct alignas(16) SplitQueries {
  int count;  // of parts; with fewer than two there is nothing to merge
  int first_line;
  int second_line;  // where the second part starts
  int part_lines;   // from there to each next one
  int sequence;
  int origin;
  int first_query;
  int queries;

  FLASH_EXT_HOST_DEVICE int line_of_part(int index) const {
    return index == 0 ? first_line : second_line + (index - 1) * part_lines;
  }
};

struct alignas(8) PartStats {
  float max;  // of the unscaled scores
  float sum;  // of the weights relative to that
};

// The pointers are null in a launch that splits nothing.
struct Parts {
  int most_queries;  // of a record
  int record_count;
  int* records_used;  // overrides that, where the device decides on the splits
  SplitQueries* records;
  PartStats* stats;  // (lines, heads)
  float* values;     // (lines, heads, v width), not yet divided by the sum
};

}  // namespace flash_ext::attention
