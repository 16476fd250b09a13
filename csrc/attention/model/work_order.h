// The order in which a launch's blocks of rows are handed to CTAs.
#pragma once

#include "attention/model/band.h"
#include "common/divisor.h"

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
  int first_group;
  int heads_kv;
  int lone_groups;
  int groups_per_section;  // divides the rest
  int members;             // for each block of a group
  int splits;              // of each of those
  int blocks;              // of rows, in each group
  int longest_block_row;
  int row_step;        // from one block to the next shorter one; may be negative
  bool draws_tickets;  // CTAs keep no common pace, so they take items from a counter and not by a stride

  bool batch_first;  // Adjacent groups have the same head, and so share a bias in L2.
  struct {
    Divisor per_block, blocks, section, members, inner_groups;
  } by;

  FLASH_EXT_HOST_DEVICE int size() const { return groups * members * splits * blocks; }

  // Called once all else is set. Plain divisions would take a CTA longer than a short block does.
  void make_divisors() {
    const auto of = [](int count) { return Divisor(max_of(count, 1)); };
    by = {of(members * splits), of(blocks), of(groups_per_section), of(members),
          of(batch_first ? groups / heads_kv : heads_kv)};
  }

  FLASH_EXT_HOST_DEVICE WorkItem operator[](int index) const {
    const auto [block, in_block] = by.per_block.divide(index);
    auto [group, rank] = by.blocks.divide(block);
    if (static_cast<int>(group) >= lone_groups) {
      const unsigned section = group - by.section.divide(group - lone_groups).remainder;
      const Divisor::Result in_section = by.section.divide(block - section * blocks);
      group = section + in_section.remainder, rank = in_section.quotient;
    }
    const auto [split, member] = by.members.divide(in_block);
    const auto [outer, inner] = by.inner_groups.divide(first_group + group);
    return {static_cast<int>(batch_first ? inner : outer), static_cast<int>(batch_first ? outer : inner),
            static_cast<int>(member), static_cast<int>(split),
            longest_block_row + static_cast<int>(rank) * row_step};
  }
};

}  // namespace flash_ext::attention
