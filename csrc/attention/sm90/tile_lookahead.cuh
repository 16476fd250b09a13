// Block::tile_at, with each tile looked up a step before it is needed. A consumer cannot start a step before
// it knows the tile, and the lookup is a read of shared memory and then one of global memory.
#pragma once

#include "attention/model/block.h"

namespace flash_ext::attention::sm90 {

template <class Config>
class TileLookahead {
 public:
  FLASH_EXT_DEVICE void start(const Block& block, int position) {
    if constexpr (kGeneral) {
      gaps_ = block.gaps;
      gap_ = gaps_.at<Config::kTiles.cols>(position);
    }
  }

  // Both positions must be in the block's span.
  FLASH_EXT_DEVICE Tile take(int position, int next_position) {
    if constexpr (!kGeneral) return {position, false};
    const Tile tile = TileGaps::tile(position, gap_);
    gap_ = gaps_.at<Config::kTiles.cols>(next_position);
    return tile;
  }

 private:
  static constexpr bool kGeneral = Config::kTier == Tier::kGeneral;
  TileGaps gaps_;
  int gap_;
};

}  // namespace flash_ext::attention::sm90
