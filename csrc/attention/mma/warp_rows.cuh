// A warp's share of its CTA's block of rows, and what it sees.
#pragma once

#include "attention/tile/score_tile.cuh"

namespace flash_ext::attention::mma {

// It lives in shared memory, beside the block. kAcross warps have the same rows, and divide the columns.
template <class Config, int kAcross = 1>
struct alignas(16) WarpRows {
  static constexpr int kHeight = Config::kTiles.warp_rows * kAcross;
  static constexpr int kCols = Config::kTiles.cols;

  Range seen;
  Range clear;

  static FLASH_EXT_DEVICE int in_block() { return threadIdx.x / 32 / kAcross * kHeight; }
  static FLASH_EXT_DEVICE int place_across() { return threadIdx.x / 32 % kAcross; }
  static FLASH_EXT_DEVICE int first(const Block& block, Pairing pairing = {}) {
    return pairing.first_row_of(block.first_row) + in_block();
  }

  // With `mask_padding`, a warp that has rows of padding masks every tile.
  FLASH_EXT_DEVICE void find(const Block& block, bool mask_padding = false, Pairing pairing = {}) {
    const Range rows = pairing.queries_of({first(block, pairing), first(block, pairing) + kHeight});
    const bool masks_all = mask_padding && (rows.begin < 0 || rows.end > block.band.rows);
    if (threadIdx.x % 32 == 0)
      *this = {block.seen_by_any(rows), masks_all ? Range::none() : block.seen_by_all(rows)};
    __syncwarp();
  }

  // With slices no warp skips a tile, since all meet in the middle of a step (exchange.cuh).
  FLASH_EXT_DEVICE bool sees(Tile tile) const {
    return Config::kTiles.slices > 1 || seen.overlaps({tile.col, tile.col + kCols});
  }

  template <bool kRowsAreQueries>
  FLASH_EXT_DEVICE ScoreTile<kRowsAreQueries> part_of(Tile tile, const Options& options,
                                                      const MaskTable& mask, const Block& block, int head,
                                                      Pairing pairing = {}) const {
    return {tile, options, mask, block, head, first(block, pairing), clear, pairing};
  }
};

}  // namespace flash_ext::attention::mma
