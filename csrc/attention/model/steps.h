// Backward's way through a block's work: its tiles from last to first and, when those are queries, the heads
// of the group within each tile. The splits of a key block take those steps in turn. So all blocks of one
// split meet the same queries at about the same time, and share them in L2.
#pragma once

#include "attention/model/schedule.h"

namespace flash_ext::attention {

struct Steps {
  int left;
  int position;
  int member;

  template <bool kHoldsQueries, int kCols>
  static FLASH_EXT_HOST_DEVICE Steps of(const Block& block, const Schedule& schedule) {
    if (kHoldsQueries) return {block.span.count, block.span.last(kCols), 0};
    const unsigned heads = schedule.group_size, splits = schedule.order.splits, split = block.split.index;
    if (splits == 1) return {block.span.count * schedule.group_size, block.span.last(kCols), 0};
    return {static_cast<int>((block.span.count * heads + (splits - 1 - split)) / splits),
            block.span.last(kCols) - static_cast<int>(split / heads) * kCols,
            static_cast<int>(split % heads)};
  }

  // It leaves `left` to the caller's loop.
  template <bool kHoldsQueries, int kCols>
  FLASH_EXT_HOST_DEVICE void advance(const Schedule& schedule) {
    position -= kHoldsQueries ? kCols : schedule.stride.cols;
    if (!kHoldsQueries && (member += schedule.stride.members) >= schedule.group_size) {
      member -= schedule.group_size;
      position -= kCols;
    }
  }
};

}  // namespace flash_ext::attention
