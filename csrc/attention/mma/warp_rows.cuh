// A warp's share of its CTA's block of rows, and what the band lets it see.
#pragma once

#include "attention/tile/mask.cuh"

namespace flash_ext::attention::mma {

template <class Config>
class WarpRows {
 public:
  static constexpr int kHeight = Config::kTiles.warp_rows;
  static constexpr int kCols = Config::kTiles.cols;

  // The shuffle tells the compiler that all lanes agree.
  FLASH_EXT_DEVICE WarpRows(const Band& band, int block_row)
      : band_(band), first_(block_row + __shfl_sync(kWholeWarp, in_block(), 0)) {}

  static FLASH_EXT_DEVICE int in_block() { return threadIdx.x / 32 * kHeight; }

  // Looks new to the compiler at each call, so that nothing made from it stays in a register across steps.
  FLASH_EXT_DEVICE int first() const {
    int row = first_;
    asm volatile("" : "+r"(row));
    return row;
  }

  // False only when the mask would hide the whole tile, or the rows are all padding.
  FLASH_EXT_DEVICE bool sees_tile(int col) const {
    const int row = first();
    const int distance = col - row;
    return (row > -kHeight) & (row < band_.rows) & (distance + kCols > band_.lo) &
           (distance - kHeight + 1 < band_.hi);
  }

  FLASH_EXT_DEVICE void mask(Fragment<kHeight, kCols>& scores, int col) const {
    const int row = first();
    mask_scores(scores, band_, band_.seen_by_all({row, row + kHeight}), row, col);
  }

 private:
  const Band& band_;
  int first_;
};

}  // namespace flash_ext::attention::mma
