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
  int block_rows;  // queries or keys
  int tile_cols;
  int group_size;
  bool flexible;   // forward's kernel of that name, which alone pairs heads, splits keys or reads a cache
  int pair_shift;  // as in Pairing
  int slots;       // blocks of one head, in all sequences; when they are packed, an upper bound
  bool overlaps_previous;  // it needs nothing of the launch before, and takes each SM that comes free
  bool reads_keys_once;    // so they need not stay in L2
  bool takes_turns;        // at the tensor cores, among forward's consumers
  struct {
    int cols, members;
  } stride;  // from one step of a key block's split to its next (model/steps.h)

  const int* has_work;  // for a launch that may not be needed, whether it is; else null
  int* ticket_counter;
  BlockPlace* places;           // by slot, when the sequences' lengths are on the device
  const bool* wrong_sequences;  // whose pages failed a check
  int sequences;
  int longest_short;    // Packed sequences up to this length have no blocks, since other kernels take them.
  BlockRanges* ranges;  // by slot, with a key range
  Range* hulls;         // with a key range, when rows are keys
  MaskTable mask;

  FLASH_EXT_HOST_DEVICE bool holds_one_query_head() const { return rows_are_queries && pair_shift == 0; }

  // Then neither the launch nor the passes that fill its tables do anything.
  FLASH_EXT_HOST_DEVICE bool is_idle() const { return has_work != nullptr && *has_work == 0; }

  FLASH_EXT_HOST_DEVICE bool is_short(const Band& of_sequence) const {
    return min_of(of_sequence.rows, of_sequence.cols) > 0 &&
           max_of(of_sequence.rows, of_sequence.cols) <= longest_short;
  }

  FLASH_EXT_HOST_DEVICE BlockPlace place_of(int slot) const {
    if (places != nullptr) return places[slot];
    const int batch = order.by.blocks.divide(slot).quotient;
    return {band, batch, (slot - batch * order.blocks) * block_rows, batch, batch};
  }

  template <bool kFlexible>
  FLASH_EXT_HOST_DEVICE Pairing pairing(const Block& block) const {
    return kFlexible ? Pairing{pair_shift, block.last_member} : Pairing{};
  }

  // The sizes are the schedule's own. As constants they save the kernel its divisions.
  template <int kRows, int kCols, bool kFlexible = false, int kAlignment = TileSpan::kAlignment>
  FLASH_EXT_HOST_DEVICE void find(int index, Block& block) const {
    const WorkItem item = order[index];
    const int shift = kFlexible ? pair_shift : 0, first_member = item.member << shift;
    block.kv_head = item.kv_head;
    block.head = item.kv_head * group_size + first_member;
    if (kFlexible) block.last_member = min_of(group_size - first_member, 1 << shift) - 1;

    // With a table the order runs over slots, and its batch entries are runs of them.
    const int index_in_batch = places != nullptr ? item.first_row : item.first_row * (1 << shift) / kRows;
    const int slot = item.batch * order.blocks + index_in_batch;
    BlockPlace& place = block;
    if (places != nullptr) {
      place = places[slot];
      if (!place.exists()) return;
      if (kFlexible && is_wrong(place)) place.band = Band::wrong(place.band.rows);
    } else {
      place = {band, item.batch, item.first_row, item.batch, item.batch};
    }
    if (order.splits > 1)
      place.split = {item.split, order.splits, slot * order.splits * min_of(block_rows, band.rows), slot};
    block.ranges = ranges != nullptr ? ranges[slot]
                                     : BlockRanges{kFlexible ? block.band.seen_by_any({0, block.band.rows})
                                                             : Range{0, kMaxLength},
                                                   {0, kMaxLength}};

    const Range rows{block.first_row, block.first_row + (kRows >> shift)}, seen = block.seen_by_any(rows);
    block.span = TileSpan::covering(seen, kCols, kAlignment);
    block.gaps = {};
    if (mask.data != nullptr && !seen.empty()) skip_empty_tiles<kCols>(block, index_in_batch, rows, seen);
    if (kFlexible && place.split.count > 1) {
      const Range share = share_of(block.span.count, place.split.index, place.split.count);
      block.span = {block.span.origin + share.begin * kCols, share.end - share.begin};
    }
  }

 private:
  FLASH_EXT_HOST_DEVICE bool is_wrong(const BlockPlace& place) const {
    return wrong_sequences != nullptr && place.sequence >= 0 && place.sequence < sequences &&
           wrong_sequences[place.sequence];
  }

  template <int kCols>
  FLASH_EXT_HOST_DEVICE void skip_empty_tiles(Block& block, int index_in_batch, Range rows,
                                              Range seen) const {
    const int head = holds_one_query_head() ? block.head : block.kv_head;
    const int* const before = mask.record(block.sequence, head, index_in_batch);
    block.gaps = {before + mask.tiles + 1, mask.varies_along_cols};
    const int* const full = before + 2 * mask.tiles + 1;
    const Range clear = block.seen_by_all(rows);
    block.unmasked = full[1] > full[0] ? clear : Range::none();
    if (mask.varies_along_cols) {
      const int first = before[seen.begin / kCols];
      block.span = {first * kCols, before[ceil_div(seen.end, kCols)] - first};
      if (block.unmasked.empty()) return;
      block.unmasked = {max_of(before[ceil_div(clear.begin, kCols)], full[0]) * kCols,
                        min_of(before[clear.end / kCols], full[1]) * kCols};
    } else if (before[1] == before[0]) {
      block.span.count = 0;
    }
  }
};

}  // namespace flash_ext::attention
