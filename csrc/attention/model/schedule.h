// From the index of a work item to its block. What depends on data on the device comes from tables, which
// small kernels (passes/passes.h) fill before the launch.
#pragma once

#include "attention/model/block.h"
#include "attention/model/mask_table.h"
#include "attention/model/options.h"
#include "attention/model/work_order.h"

namespace flash_ext::attention {

// Key ranges are summarized in runs of this many queries, so that a block of keys can pass over most of them.
inline constexpr int kQueriesPerHull = 256;

struct Schedule {
  WorkOrder order;
  Band band;
  bool rows_are_queries;
  int block_rows;
  int tile_cols;
  int slots;               // blocks of one head, in all sequences; when they are packed, an upper bound
  bool overlaps_previous;  // it needs nothing of the launch before, and takes each SM that comes free
  bool takes_turns;        // at the tensor cores, among forward's consumers

  const int* has_work;  // for a launch that is mostly not needed, whether it is; else null
  int* ticket_counter;
  BlockPlace* places;   // by slot, when sequences are packed
  BlockRanges* ranges;  // by slot, with a key range
  Range* hulls;         // with a key range, when rows are keys
  MaskTable mask;

  // Then neither the launch nor the passes that fill its tables do anything.
  FLASH_EXT_HOST_DEVICE bool is_idle() const { return has_work != nullptr && *has_work == 0; }

  FLASH_EXT_HOST_DEVICE BlockPlace place_of(int slot) const {
    if (places != nullptr) return places[slot];
    const int batch = static_cast<unsigned>(slot) / order.blocks;
    return {band, batch, (slot - batch * order.blocks) * block_rows, batch, batch};
  }

  // Of a block of queries.
  FLASH_EXT_HOST_DEVICE int query_head(const Block& block) const {
    return block.kv_head * order.members + block.member;
  }

  // The sizes are the schedule's own. As constants they save the kernel its divisions.
  template <int kRows, int kCols>
  FLASH_EXT_HOST_DEVICE void find(int index, Block& block) const {
    const WorkItem item = order[index];
    block.kv_head = item.kv_head;
    block.member = item.member;

    // With packed sequences the order runs over slots, and its batch entries are runs of them.
    const int slot =
        item.batch * order.blocks + (places != nullptr ? item.first_row : item.first_row / kRows);
    BlockPlace& place = block;
    if (places != nullptr) {
      place = places[slot];
      if (!place.exists()) return;
    } else {
      place = {band, item.batch, item.first_row, item.batch, item.batch};
    }
    block.ranges = ranges != nullptr ? ranges[slot] : BlockRanges{{0, kMaxLength}, {0, kMaxLength}};

    const Range seen = block.seen_by_any({block.first_row, block.first_row + kRows});
    block.span = TileSpan::covering(seen, kCols);
    block.gaps = {};
    block.unmasked = {0, kMaxLength};
    if (mask.data != nullptr && !seen.empty()) skip_empty_tiles<kRows, kCols>(block, seen);
  }

 private:
  template <int kRows, int kCols>
  FLASH_EXT_HOST_DEVICE void skip_empty_tiles(Block& block, Range seen) const {
    const int head = rows_are_queries ? query_head(block) : block.kv_head;
    const int* const before = mask.record(block.sequence, head, block.first_row / kRows);
    block.gaps = {before + mask.tiles + 1, mask.varies_along_cols};
    const int* const run = before + 2 * mask.tiles + 1;
    if (run[1] == run[0]) block.unmasked = Range::none();
    if (mask.varies_along_cols) {
      block.unmasked = block.unmasked & Range{run[0] * kCols, run[1] * kCols};
      const int first = before[seen.begin / kCols];
      block.span = {first * kCols, before[ceil_div(seen.end, kCols)] - first};
    } else if (before[1] == before[0]) {
      block.span.count = 0;
    }
  }
};

}  // namespace flash_ext::attention
