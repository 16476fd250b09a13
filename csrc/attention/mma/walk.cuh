// What a CTA of backward is given, and its way through that work.
#pragma once

#include "attention/mma/copy.cuh"
#include "attention/mma/cta.cuh"
#include "attention/model/steps.h"
#include "attention/plan/tiles.h"

namespace flash_ext::attention::mma {

// A side's two operands are named by their width: `qk` is Q or K, and `v` is dO or V.
struct Side {
  HalfTensor qk, v;
};

struct BackwardArgs {
  Side held, streamed;
  BackwardParams params;
  Schedule schedule;
  BackwardTensors tensors;
};

// A CTA's steps, with the tiles that they read.
template <class Config>
class Walk {
 public:
  FLASH_EXT_DEVICE Walk(const BackwardArgs& args, const Block& block)
      : schedule_(args.schedule), block_(block), steps_(Steps::of<kHoldsQueries, kCols>(block, schedule_)) {}

  FLASH_EXT_DEVICE bool done() const { return steps_.left <= 0; }
  FLASH_EXT_DEVICE Tile tile() const { return tile_at<Config>(block_, steps_.position); }
  FLASH_EXT_DEVICE TileSource source() const {
    return done() ? TileSource{} : TileSource{steps_.member, tile().col, block_.band.cols};
  }

  FLASH_EXT_DEVICE void advance() {
    --steps_.left;
    steps_.advance<kHoldsQueries, kCols>(schedule_);
  }

 private:
  static constexpr bool kHoldsQueries = holds_queries(Config::kGradients);
  static constexpr int kCols = Config::kTiles.cols;

  const Schedule& schedule_;
  const Block& block_;
  Steps steps_;
};

}  // namespace flash_ext::attention::mma
