// What passes/place_blocks.cu needs in forward, besides the schedule whose table of blocks it fills.
#pragma once

#include "attention/model/block.h"
#include "attention/model/cache.h"
#include "attention/model/key_splits.h"

namespace flash_ext::attention {

// The sequences that go to the decoding kernel, in runs of queries that one of its CTAs can hold. They stay
// in the order of the batch, with unused entries between, so that the same call is always split the same way.
struct DecodeList {
  BlockPlace* entries;  // null unless queries are packed
  int size;
  int run_queries;
  bool takes_all;  // else only the sequences that are a single run

  FLASH_EXT_HOST_DEVICE bool takes(int queries) const {
    return size > 0 && (takes_all || queries <= run_queries);
  }
  // The rows before the first sequence count as sequence -1. Each has one entry besides its whole runs.
  FLASH_EXT_HOST_DEVICE int first_entry(int sequence, int first_token) const {
    return sequence + 1 + (takes_all ? first_token / run_queries : 0);
  }
};

// The packed sequences that go to the kernels for short ones.
struct ShortList {
  BlockPlace* entries;  // by sequence, without rows for the others; null if there is no list to fill
  int* any_left;        // for the tile kernels
};

struct Placement {
  CacheIndices cache;
  DecodeList decoded;
  SplitRule rule;
  int* records_used;  // null if nothing is to be split
  bool* verdicts;     // if the pages are yet to be checked: a result, for each sequence
  ShortList shorts = {};
};

}  // namespace flash_ext::attention
