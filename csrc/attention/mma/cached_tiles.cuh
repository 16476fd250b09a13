// Tiles of keys or values from a KV cache, whose rows are looked up one by one.
#pragma once

#include "attention/mma/exchange.cuh"
#include "attention/mma/stream.cuh"
#include "attention/model/forward_params.h"

namespace flash_ext::attention::mma {

// It serves a Stream as StreamedTiles does. Slots that no query sees may hold anything, so they
// become zeros. The pages of the others have been checked.
template <class Config, int kWidth>
class CachedTiles {
 public:
  using Tile = typename StreamedTiles<Config, kWidth>::Tile;
  using Storage = typename StreamedTiles<Config, kWidth>::Storage;

  FLASH_EXT_DEVICE CachedTiles(Storage& tiles, const HalfTensor& tensor, int width,
                               const ForwardParams& params, const Block& block)
      : tiles_(tiles),
        tensor_(tensor),
        params_(params),
        block_(block),
        copy_(tensor, width, {0, 0, first_channel()}) {}

  FLASH_EXT_DEVICE void start(int stage, const TileSource& source) {
    const Range seen = block_.ranges.seen & Range{0, source.rows};
    const int first_slot = params_.problem.has_lengths_on_device() ? block_.col_origin : 0;
    copy_.gather(tiles_[stage], [&](int row) -> const uint16_t* {
      const int key = source.first_row + row;
      if (!seen.holds({key, key + 1})) return nullptr;
      return row_at(tensor_, params_.cache.pages.place_of(block_.sequence, first_slot + key),
                    block_.kv_head) +
             first_channel();
    });
  }
  FLASH_EXT_DEVICE void finish(int stage) { copy_.finish(tiles_[stage]); }

 private:
  static FLASH_EXT_DEVICE int first_channel() { return own_slice<Config>() * kWidth; }

  Storage& tiles_;
  const HalfTensor& tensor_;
  const ForwardParams& params_;
  const Block& block_;
  TileCopy<Config, Tile> copy_;
};

}  // namespace flash_ext::attention::mma
