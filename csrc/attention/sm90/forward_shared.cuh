// What the roles of the Hopper forward kernel have in common: its arguments and its shared memory.
#pragma once

#include "attention/model/forward_params.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/staged_store.cuh"

namespace flash_ext::attention::sm90 {

struct ForwardArgs {
  CUtensorMap q, k, v, out;
  PairedAxis queries;
  RowAxis keys;
  ForwardParams params;
  Schedule schedule;
  bool pads_heads;  // Some block has fewer heads than rows for a query.
};

// A consumer's share of a block. The producer hands it over together with the queries.
struct alignas(16) ForwardTask {
  int block;           // in the ring of blocks
  int tiles;           // to compute; negative says that the work is over
  int skipped_before;  // tiles that only other consumers' queries see
  int skipped_after;
  Range clear;   // positions known to need no mask
  int position;  // of the first tile to compute
};

// A consumer's rows, which are (query, head) pairs.
FLASH_EXT_DEVICE Range rows_of(const Block& block, Pairing pairing, int consumer) {
  const int first = pairing.first_row_of(block.first_row) + consumer * kWarpgroupRows;
  return {first, first + kWarpgroupRows};
}

// Config gives kType, kDims, kTier, kSource and kTiles.
template <class Config>
struct ForwardLoads {
  static constexpr Tiles kTiles = Config::kTiles;
  static constexpr bool kCached = Config::kSource == KeySource::kCache;
  using QTile = SharedTile<Config::kType, kWarpgroupRows, Config::kDims.qk>;
  using KTile = SharedTile<Config::kType, kTiles.cols, Config::kDims.qk>;
  using VTile = SharedTile<Config::kType, kTiles.cols, Config::kDims.v>;

  QTile q[kTiles.consumers][kTiles.row_stages];
  KTile k[kTiles.qk_stages];
  VTile v[kTiles.v_stages];
  Tile tiles[kTiles.qk_stages];  // where each stage of K lies
  BlockRing<kTiles.row_stages> blocks;
  ForwardTask tasks[kTiles.consumers][kTiles.row_stages];
  RingBarriers<kTiles.row_stages> q_ring[kTiles.consumers];
  RingBarriers<kTiles.qk_stages> k_ring;
  RingBarriers<kTiles.v_stages> v_ring;

  FLASH_EXT_DEVICE void init_barriers() {
    constexpr int kWritingWarps = kCached ? 4 : 0;
    for (auto& ring : q_ring) ring.init(4);
    k_ring.init(4 * kTiles.consumers, kWritingWarps);
    v_ring.init(4 * kTiles.consumers, kWritingWarps);
  }
};

template <class Config>
using ForwardShared =
    WithStaging<ForwardLoads<Config>, Staging<Config::kType, Config::kDims.v, Config::kTiles.consumers>>;

}  // namespace flash_ext::attention::sm90
