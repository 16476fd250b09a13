// Where a warp's tile of scores lies. Masks, biases and dropout take their coordinates from here, whether the
// rows are queries or keys.
#pragma once

#include "attention/model/mask_table.h"
#include "attention/model/options.h"
#include "common/fragment.cuh"

namespace flash_ext::attention {

struct AlibiRow {
  float slope;
  int diagonal;  // the column at the row's own position
};

template <bool kQueriesAreRows>
struct ScoreTile : Tile {
  static constexpr bool kRowsAreQueries = kQueriesAreRows;

  const Options& options;
  const MaskTable& mask;
  const Block& block;
  int head;  // of the queries; the first, if they are paired
  int warp_row;
  Range clear;  // columns that neither the band nor a key range hides from any of the warp's rows
  Pairing pairing = {};

  FLASH_EXT_DEVICE FragmentCoords coords() const { return FragmentCoords::of_warp(warp_row, col); }

  // The query or key of this thread's row r, and its query head.
  FLASH_EXT_DEVICE int row(int r) const { return pairing.query_of(coords().row(r)); }
  FLASH_EXT_DEVICE int head_of(int r) const { return head + pairing.member_of(coords().row(r)); }

  // Padding counts as the nearest real row or column, so that it can be looked up.
  FLASH_EXT_DEVICE int real_row(int r) const { return clamped(row(r), 0, block.band.rows - 1); }
  FLASH_EXT_DEVICE int real_col(int c) const { return min_of(coords().col(c), block.band.cols - 1); }

  FLASH_EXT_DEVICE AlibiRow alibi_of(int r) const {
    return {options.slopes.of(block.sequence, head_of(r)), row(r) + block.band.cols - block.band.rows};
  }

  // Where this thread's row r starts in a mask or a bias.
  FLASH_EXT_DEVICE int64_t start_of_row(const ScoreTensor& tensor, int r) const {
    const int64_t row_stride = kRowsAreQueries ? tensor.query_stride : tensor.key_stride;
    return (block.sequence * tensor.batch_stride + head_of(r) * tensor.head_stride) +
           real_row(r) * row_stride;
  }

  template <class Entry>
  FLASH_EXT_DEVICE const Entry* row_of(const ScoreTensor& tensor, int r) const {
    return static_cast<const Entry*>(tensor.data) + start_of_row(tensor, r);
  }

  // Calls apply(score, entry) with each score's entry of a mask or a bias.
  template <class Entry, int kHeight, int kWidth, class Apply>
  FLASH_EXT_DEVICE void with_entries(Fragment<kHeight, kWidth>& scores, const ScoreTensor& tensor,
                                     Apply apply) const {
    const int64_t col_stride = kRowsAreQueries ? tensor.key_stride : tensor.query_stride;

    if (kRowsAreQueries && tensor.in_pairs && col + kWidth <= block.band.cols) {
      using Pair = std::conditional_t<sizeof(Entry) == 4, float2,
                                      std::conditional_t<sizeof(Entry) == 2, ushort2, uchar2>>;
      const Pair* pairs[kHeight / 8];
#pragma unroll
      for (int r = 0; r < scores.kRows; ++r) {
        pairs[r] = opaque(reinterpret_cast<const Pair*>(row_of<Entry>(tensor, r) + coords().first_col));
      }
      scores.for_each([&](float&, int r, int c) {
        if (c % 2 != 0) return;
        const Pair pair = __ldca(pairs[r] + FragmentCoords::col_step(c) / 2);
        apply(scores(r, c), pair.x);
        apply(scores(r, c + 1), pair.y);
      });
    } else {
      scores.for_each([&](float& score, int r, int c) {
        apply(score, row_of<Entry>(tensor, r)[real_col(c) * col_stride]);
      });
    }
  }
};

}  // namespace flash_ext::attention
