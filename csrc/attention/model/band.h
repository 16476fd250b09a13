// Which keys a query sees, and so which tiles a kernel visits and which of them need a mask.
#pragma once

#include <cstdint>

#include "common/integer.h"

namespace flash_ext::attention {

inline constexpr int kMaxLength = 1 << 30;

// Half open, and empty when end <= begin.
struct alignas(8) Range {
  int begin;
  int end;

  // Everything lies both before its beginning and past its end.
  static FLASH_EXT_HOST_DEVICE Range none() { return {kMaxLength, 0}; }

  FLASH_EXT_HOST_DEVICE bool empty() const { return end <= begin; }
  FLASH_EXT_HOST_DEVICE Range operator&(Range other) const {
    return {max_of(begin, other.begin), min_of(end, other.end)};
  }
  FLASH_EXT_HOST_DEVICE bool holds(Range other) const { return (begin <= other.begin) & (other.end <= end); }
  FLASH_EXT_HOST_DEVICE bool overlaps(Range other) const { return !(*this & other).empty(); }
};

// `count` tiles side by side, the first at column `origin`.
struct TileSpan {
  int origin;
  int count;

  // Tiles start on multiples of this, which keeps per-column data aligned for vector loads.
  static constexpr int kAlignment = 16;

  static FLASH_EXT_HOST_DEVICE TileSpan covering(Range cols, int tile_cols, int alignment = kAlignment) {
    if (cols.empty()) return {0, 0};
    const int origin = cols.begin / alignment * alignment;
    return {origin, ceil_div(cols.end - origin, tile_cols)};
  }

  FLASH_EXT_HOST_DEVICE int last(int tile_cols) const { return origin + (count - 1) * tile_cols; }
};

// The visible part of the score matrix: row i sees the columns i + lo <= j < i + hi. Causal masks and
// windows are both bands, and so is a band's transpose, which serves the kernels whose rows are keys.
struct Band {
  int rows;
  int cols;
  int lo;
  int hi;

  // Aligned bottom-right, both sides inclusive; a negative side is unbounded.
  template <class Side>
  static FLASH_EXT_HOST_DEVICE Band of_window(int seqlen_q, int seqlen_k, Side left, Side right) {
    const int shift = seqlen_k - seqlen_q;
    const bool sees_first = left < 0 || left >= seqlen_k;
    const bool sees_last = right < 0 || right >= seqlen_q;
    return {seqlen_q, seqlen_k, sees_first ? 1 - seqlen_q : shift - static_cast<int>(left),
            sees_last ? seqlen_k : shift + static_cast<int>(right) + 1};
  }

  // Of a packed sequence that has a wrong offset. It sees nothing, and its results are NaN.
  static FLASH_EXT_HOST_DEVICE Band wrong(int rows) { return {rows, 0, 0, -kMaxLength}; }
  FLASH_EXT_HOST_DEVICE bool is_wrong() const { return hi == -kMaxLength; }

  FLASH_EXT_HOST_DEVICE Band transposed() const { return {cols, rows, 1 - hi, 1 - lo}; }

  FLASH_EXT_HOST_DEVICE bool is_full() const { return lo <= 1 - rows && hi >= cols; }

  FLASH_EXT_HOST_DEVICE bool last_row_is_longest() const {
    const Range first = seen_by(0), last = seen_by(rows - 1);
    return last.end - last.begin > first.end - first.begin;
  }

  // A row outside the matrix, which only pads a tile, counts as the nearest real one.
  FLASH_EXT_HOST_DEVICE Range seen_by(int row) const {
    row = clamped(row, 0, rows - 1);
    return {max_of(row + lo, 0), min_of(row + hi, cols)};
  }

  FLASH_EXT_HOST_DEVICE Range seen_by_any(Range block) const {
    if (!block.overlaps({0, rows})) return {0, 0};
    return {seen_by(block.begin).begin, seen_by(block.end - 1).end};
  }

  // A tile inside this range needs no mask.
  FLASH_EXT_HOST_DEVICE Range seen_by_all(Range block) const {
    return {seen_by(block.end - 1).begin, seen_by(block.begin).end};
  }

  // The tiles of `tile_cols` columns that hold all that a block of rows sees.
  FLASH_EXT_HOST_DEVICE TileSpan tiles_for(Range block, int tile_cols) const {
    return TileSpan::covering(seen_by_any(block), tile_cols);
  }
};

}  // namespace flash_ext::attention
