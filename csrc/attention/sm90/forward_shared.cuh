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
  bool pads_heads = false;       // Some block has fewer heads than rows for a query.
  Eviction eviction = {};        // of keys and values from L2
  bool prefetches_keys = false;  // while the schedule's tables are being filled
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

// What the producer asks the loaders of a cache for.
struct alignas(16) TileRequest {
  Range seen;  // rows of the tile
  int first_slot;
  int sequence;
  int head;  // negative says that the work is over
};

// The producer runs this far ahead of the loaders, which gives it time to find the next block.
struct TileRequests {
  static constexpr int kCount = 3;

  TileRequest stages[kCount];
  RingBarriers<kCount> ring;
};

// A consumer's rows, which are (query, head) pairs.
FLASH_EXT_DEVICE Range rows_of(const Block& block, Pairing pairing, int consumer) {
  const int first = pairing.first_row_of(block.first_row) + consumer * kWarpgroupRows;
  return {first, first + kWarpgroupRows};
}

// Config gives kType, kDims, kTier, kFlexible, kCaps and kTiles.
template <class Config>
struct ForwardLoads {
  static constexpr Tiles kTiles = Config::kTiles;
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
  TileRequests requests;

  FLASH_EXT_DEVICE void init_barriers() {
    for (auto& ring : q_ring) ring.init(4);
    k_ring.init(4 * kTiles.consumers);
    v_ring.init(4 * kTiles.consumers);
    if constexpr (Config::kFlexible) requests.ring.init(2);
  }
};

template <class Config>
using ForwardShared =
    WithStaging<ForwardLoads<Config>, Staging<Config::kType, Config::kDims.v, Config::kTiles.consumers>>;

}  // namespace flash_ext::attention::sm90
