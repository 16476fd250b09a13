// The order in which a launch's blocks of rows are handed to CTAs.
#pragma once

#include "attention/model/band.h"

namespace flash_ext::attention {

struct WorkItem {
  int batch;
  int kv_head;
  int member;  // of a block of queries: which of the group's heads it has, or which set of paired ones
  int split;
  int first_row;
};

// The steps that one of `parts` splits takes of `total`. Shares differ by at most one, and may be empty.
FLASH_EXT_HOST_DEVICE Range share_of(int total, int part, int parts) {
  const int least = total / parts;
  const int extra = total % parts;
  return {part * least + min_of(part, extra), (part + 1) * least + min_of(part + 1, extra)};
}

// A group is one KV head of one batch entry, and all its items read the same data. Taken by itself, a group's
// items start at nearly the same time, and so share that data in L2. But work that ends on a long block
// leaves SMs idle. So the later groups go in sections, in which the longest blocks of all come first.
struct WorkOrder {
  int groups;
  int heads_kv;
  int lone_groups;
  int groups_per_section;  // divides the rest
  int members;             // for each block of a group
  int splits;              // of each of those
  int blocks;              // of rows, in each group
  int longest_block_row;
  int row_step;        // from one block to the next shorter one; may be negative
  bool draws_tickets;  // CTAs keep no common pace, so they take items from a counter and not by a stride

  FLASH_EXT_HOST_DEVICE int size() const { return groups * members * splits * blocks; }

  FLASH_EXT_HOST_DEVICE WorkItem operator[](int index) const {
    const unsigned block = static_cast<unsigned>(index) / (members * splits);
    const unsigned in_block = index - block * members * splits;
    const unsigned groups_before = block / blocks;
    const bool lone = static_cast<int>(groups_before) < lone_groups;
    const unsigned width = lone ? 1 : groups_per_section;
    const unsigned first_group = groups_before - (groups_before - lone_groups) % width;
    const unsigned in_section = block - first_group * blocks;
    const unsigned group = first_group + in_section % width;
    const int rank = in_section / width;
    const int split = splits > 1 ? in_block / members : 0;
    return {static_cast<int>(group / heads_kv), static_cast<int>(group % heads_kv),
            static_cast<int>(in_block) - split * members, split, longest_block_row + rank * row_step};
  }
};

}  // namespace flash_ext::attention
