// The tiles that go past a CTA's rows, and every barrier that guards them.
//
// A step reads two operands, and its first product reads only one of them. With one buffer each they take
// turns: the second loads under that product, and the next step's first under the last one. With two buffers
// each, both load a whole step ahead, and one barrier a step is enough.
#pragma once

#include "attention/mma/copy.cuh"

namespace flash_ext::attention::mma {

template <class Config, int kWidth>
class StreamedTiles {
 public:
  using Tile = SharedTile<Config::kTiles.cols, kWidth>;
  using Storage = Tile[Config::kTiles.stages];

  FLASH_EXT_DEVICE StreamedTiles(Storage& tiles, const HalfTensor& tensor, int width, Head head)
      : tiles_(tiles), copy_(tensor, width, head) {}

  FLASH_EXT_DEVICE void start(int stage, const TileSource& source) { copy_.start(tiles_[stage], source); }
  FLASH_EXT_DEVICE void finish(int stage) { copy_.finish(tiles_[stage]); }

 private:
  Storage& tiles_;
  TileCopy<Config, Tile> copy_;
};

// Queries, which travel with their row terms.
template <class Config>
class StreamedQueries {
 public:
  using Tiles = StreamedTiles<Config, Config::kDims.qk>;
  using TermStorage = TermTile<Config::kTiles.cols>[Config::kTiles.stages];

  FLASH_EXT_DEVICE StreamedQueries(const Tiles& tiles, TermStorage& term_tiles,
                                   const HeadTensor<float>& terms, const float* const& head)
      : tiles_(tiles), term_tiles_(term_tiles), copy_(terms, head) {}

  FLASH_EXT_DEVICE void start(int stage, const TileSource& source) {
    tiles_.start(stage, source);
    copy_.start(term_tiles_[stage], source);
  }
  FLASH_EXT_DEVICE void finish(int stage) {
    tiles_.finish(stage);
    copy_.finish(term_tiles_[stage]);
  }

 private:
  Tiles tiles_;
  TermStorage& term_tiles_;
  TermCopy<Config, Config::kTiles.cols> copy_;
};

// Every warp makes all of a step's calls, in the order below, also when it has no use for the tile.
template <class Config, class First, class Second>
class Stream {
 public:
  FLASH_EXT_DEVICE Stream(const First& first, const Second& second, const TileSource& source)
      : first_(first), second_(second) {
    first_.start(0, source);
    if constexpr (kRunsAhead) second_.start(0, source);
  }

  // The buffers of this step.
  FLASH_EXT_DEVICE int stage() const { return kRunsAhead ? stage_ : 0; }

  // Past this barrier the first operand is there, and no warp still reads the step before.
  FLASH_EXT_DEVICE void wait_for_first(const TileSource& current, const TileSource& next) {
    if constexpr (kRunsAhead) stage_ ^= 1;
    first_.finish(stage());
    if constexpr (kRunsAhead) second_.finish(stage());
    meet();
    if constexpr (kRunsAhead) {
      first_.start(stage_ ^ 1, next);
      second_.start(stage_ ^ 1, next);
    } else {
      second_.start(0, current);
    }
  }

  // Past this barrier the second operand is there, and no warp is still in the first product.
  FLASH_EXT_DEVICE void wait_for_second() {
    if constexpr (kRunsAhead) return;
    second_.finish(0);
    meet();
  }

  // For a step that reads its first operand again after that: past this barrier, no warp still does.
  FLASH_EXT_DEVICE void wait_for_readers_of_first() {
    if constexpr (!kRunsAhead) __syncthreads();
  }

  FLASH_EXT_DEVICE void replace_first(const TileSource& next) {
    if constexpr (!kRunsAhead) first_.start(0, next);
  }

  // The last step starts a tile of zeros, which must land before the CTA gives up its shared memory.
  FLASH_EXT_DEVICE void close() { Config::Arch::wait_for_copies(); }

 private:
  static_assert(Config::kTiles.stages == 1 || Config::kTiles.stages == 2);
  static constexpr bool kRunsAhead = Config::kTiles.stages == 2;

  static FLASH_EXT_DEVICE void meet() {
    Config::Arch::wait_for_copies();
    __syncthreads();
  }

  First first_;
  Second second_;
  int stage_ = 1;
};

template <class Config, class First, class Second>
FLASH_EXT_DEVICE Stream<Config, First, Second> open_stream(const First& first, const Second& second,
                                                           const TileSource& source) {
  return {first, second, source};
}

}  // namespace flash_ext::attention::mma
