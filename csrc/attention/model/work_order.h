// The order in which a launch's blocks of rows are handed to CTAs.
#pragma once

#include "attention/model/band.h"

namespace flash_ext::attention {

struct WorkItem {
  int batch;
  int kv_head;
  int member;  // which query head of the group, or which split of a key block's queries
  int first_row;
};

// The steps that one of `parts` splits takes of `total`. Shares differ by at most one, and may be empty.
FLASH_EXT_HOST_DEVICE Range share_of(int total, int part, int parts) {
  const int least = total / parts;
  const int extra = total % parts;
  return {part * least + min_of(part, extra), (part + 1) * least + min_of(part + 1, extra)};
}

// A group is one KV head of one batch entry, and all its items read the same data. Groups are taken a
// section at a time, so that this data stays in L2. Within a section the longest blocks come first, so
// that the short ones fill the gaps at the end.
struct WorkOrder {
  int groups;
  int heads_kv;
  int groups_per_section;
  int members;  // items for each block of a group
  int blocks;   // of rows, in each group
  int longest_block_row;
  int row_step;        // from one block to the next shorter one; may be negative
  bool draws_tickets;  // CTAs keep no common pace, so they take items from a counter and not by a stride

  FLASH_EXT_HOST_DEVICE int size() const { return groups * members * blocks; }

  FLASH_EXT_HOST_DEVICE WorkItem operator[](int index) const {
    // Counting from the end puts the one partial section first, where it cannot unbalance the finish.
    const unsigned from_end = size() - 1 - index;
    const unsigned section_size = groups_per_section * members * blocks;
    const unsigned section = from_end / section_size;
    const unsigned groups_after = section * groups_per_section;
    const unsigned width = min_of<unsigned>(groups_per_section, groups - groups_after) * members;

    const unsigned in_section = from_end - section * section_size;
    const int rank = blocks - 1 - in_section / width;
    const unsigned slot = (groups - groups_after) * members - 1 - in_section % width;
    const unsigned group = slot / members;
    return {static_cast<int>(group / heads_kv), static_cast<int>(group % heads_kv),
            static_cast<int>(slot % members), longest_block_row + rank * row_step};
  }
};

}  // namespace flash_ext::attention
