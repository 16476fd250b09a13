// A block of rows that a CTA holds, and the tiles of columns that it has to visit.
#pragma once

#include "attention/model/pairing.h"
#include "attention/model/problem.h"

namespace flash_ext::attention {

// Which of the CTAs that share a block's columns this one is. Forward's each leave a part (model/parts.h).
struct Split {
  int index;
  int count;
  int first_line;  // of the block's parts
  int record;      // its index among the merge's

  static FLASH_EXT_HOST_DEVICE Split whole() { return {0, 1, 0, 0}; }
};

// Rows and columns count from the start of their sequence. An origin is what takes the place of a tensor's
// batch index: the batch entry or, when sequences are packed, the sequence's first token. In a cache the
// columns' origin is the sequence's first slot.
struct alignas(16) BlockPlace {
  Band band;  // of the sequence
  int sequence;
  int first_row;  // a query or a key, whatever the pairing
  int row_origin;
  int col_origin;
  Split split = Split::whole();

  // Packed rows before the first sequence count as sequence -1, and those after the last as one more
  // sequence. Both see nothing. Lower numbers mark the unused end of a table of blocks.
  static constexpr int kUnused = -2;
  static constexpr int kPastTheEnd = -3;  // and so is everything later in the order of work

  FLASH_EXT_HOST_DEVICE bool exists() const { return sequence > kUnused; }
};

// What `key_range` lets a block see. Without one, the flexible kernel's `seen` is what its sequence sees.
struct alignas(16) BlockRanges {
  Range seen;   // by any of its rows
  Range clear;  // by all of them
};

struct alignas(8) Tile {
  static constexpr int kByEntries = 1, kByBlocks = 2, kByAny = kByEntries | kByBlocks;

  int col;
  int masked;  // which masks hide part of it
};

// Tiles are walked by position, a tile's width apart. Position and column differ only where a mask
// leaves tiles out. A tile's gap is that difference, plus its `masked`.
struct TileGaps {
  const int* data;  // null without a mask
  int stride;       // 0 when the mask is the same in every column

  template <int kCols>
  FLASH_EXT_HOST_DEVICE Tile tile_at(int position) const {
    const int gap = data != nullptr ? data[static_cast<unsigned>(position) / kCols * stride] : 0;
    return {position + (gap & ~Tile::kByAny), gap & Tile::kByAny};
  }
};

struct Block : BlockPlace {
  BlockRanges ranges;
  TileSpan span;  // of positions
  int kv_head;
  int head;         // the first of a block of queries
  int last_member;  // as in Pairing
  TileGaps gaps;
  Range unmasked;  // with gaps: positions at which nothing is hidden from any row

  FLASH_EXT_HOST_DEVICE Range seen_by_any(Range rows) const { return band.seen_by_any(rows) & ranges.seen; }
  FLASH_EXT_HOST_DEVICE Range seen_by_all(Range rows) const { return band.seen_by_all(rows) & ranges.clear; }

  // Positions whose tiles are known to need no mask.
  FLASH_EXT_HOST_DEVICE Range clear_positions(Range rows) const {
    return gaps.data != nullptr ? unmasked : seen_by_all(rows);
  }
};

}  // namespace flash_ext::attention
