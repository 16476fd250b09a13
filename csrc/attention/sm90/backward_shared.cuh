// What the roles of the Hopper backward kernel have in common. backward.cuh describes the method.
#pragma once

#include "attention/model/steps.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/staged_store.cuh"

namespace flash_ext::attention::sm90 {

// A side's two operands are named by their width: `qk` is Q or K, and `v` is dO or V.
struct SideMaps {
  CUtensorMap qk, v;
  RowAxis axis;
};

struct BackwardArgs {
  SideMaps held, streamed;
  CUtensorMap qk_gradient, v_gradient;
  CUtensorMap terms;
  BackwardParams params;
  Schedule schedule;
  BackwardTensors tensors;
  Chunk chunk;
};

// A consumer's share of a block.
struct alignas(16) BackwardTask {
  Steps steps;  // a negative count says that the work is over
  int block;    // in the ring of blocks
  Range seen;   // positions at which any of the rows may see something
  Range clear;  // positions known to need no mask
};

// Config gives kType, kDims (of a slice), kTier, kGradients and kTiles.
template <class Config>
struct BackwardLoads {
  static constexpr Tiles kTiles = Config::kTiles;
  static constexpr bool kHoldsQueries = holds_queries(Config::kGradients);
  static constexpr bool kSumsDeltas = Config::kGradients == Gradients::kDeltas;
  static constexpr bool kMakesDp = Config::kGradients != Gradients::kValue;
  static constexpr bool kMakesDv = makes_dv(Config::kGradients);
  static constexpr bool kStoresScores = Config::kGradients == Gradients::kQueryAndScores;
  static constexpr bool kSumsDq = sums_dq(Config::kGradients);
  static constexpr int kHeldTiles = kTiles.consumers * kTiles.row_stages;
  static constexpr int kDsStages = 2;
  // How the consumers share a step's dQ: by queries, by alternate steps, or else by channels.
  static constexpr bool kSplitsQueries = kTiles.cols > kWarpgroupRows;
  static constexpr bool kAlternates = !kSplitsQueries && Config::kDims.qk < 128;
  static constexpr int kDqChannels = Config::kDims.qk / (kSumsDq && !kSplitsQueries && !kAlternates ? 2 : 1);

  using HeldQk = SharedTile<Config::kType, kWarpgroupRows, Config::kDims.qk, panel_width(kDqChannels)>;
  using HeldV = SharedTile<Config::kType, kWarpgroupRows, Config::kDims.v>;
  using StreamedQk = SharedTile<Config::kType, kTiles.cols, Config::kDims.qk>;
  using StreamedV = SharedTile<Config::kType, kTiles.cols, Config::kDims.v>;
  using DsTile = SharedTile<Config::kType, kWarpgroupRows, kTiles.cols>;
  using Terms = TermTile<kHoldsQueries ? kWarpgroupRows : kTiles.cols>;

  HeldQk held_qk[kHeldTiles];
  StreamedQk streamed_qk[kTiles.qk_stages];
  StreamedV streamed_v[kTiles.v_stages];
  std::conditional_t<kMakesDp, HeldV, char> held_v[kHeldTiles];
  std::conditional_t<kSumsDq, DsTile, char> ds[kDsStages][kTiles.consumers];
  ScoreMailbox<kTiles.slices, kTiles.cols> mail[4 * kTiles.consumers];  // by warp, for S and dP in turn
  Terms terms[kHoldsQueries ? kHeldTiles : kTiles.qk_stages];           // they travel with Q
  Tile tiles[kTiles.qk_stages];                                         // where each stage lies
  BlockRing<kTiles.row_stages, kTiles.slices> blocks;
  BackwardTask tasks[kHeldTiles];

  // In the first three rings, consumers wait for the producer's loads and it waits for their reads. `terms`
  // is guarded by the ring that has Q.
  RingBarriers<kTiles.row_stages> held_ring[kTiles.consumers];  // guards held_qk, held_v and tasks
  RingBarriers<kTiles.qk_stages> qk_ring;                       // guards streamed_qk and tiles
  RingBarriers<kTiles.v_stages> v_ring;                         // guards streamed_v
  RingBarriers<kDsStages> ds_ring;  // guards ds, which the consumers write for each other

  static FLASH_EXT_DEVICE int held_slot(int consumer, int stage) {
    return consumer * kTiles.row_stages + stage;
  }

  // The counts are of warps, four to a consumer.
  FLASH_EXT_DEVICE void init_barriers() {
    for (auto& ring : held_ring) ring.init(kSumsDq ? 8 : 4);  // dQ reads the other consumer's keys too
    qk_ring.init(4 * kTiles.consumers);
    v_ring.init(4 * kTiles.consumers);
    if constexpr (kSumsDq) ds_ring.init(kAlternates ? 4 : 8, 8);
    for (auto& box : mail) box.init_barriers();
  }

  static FLASH_EXT_DEVICE int slice() { return own_slice<kTiles.slices>(); }

  static FLASH_EXT_DEVICE void advance(Steps& steps, const BackwardArgs& args) {
    steps.advance<kHoldsQueries, kTiles.cols>(args.schedule);
  }

  static FLASH_EXT_DEVICE int query_head(const Steps& steps, const Block& block, const BackwardArgs& args) {
    return block.head + (kHoldsQueries ? 0 : steps.member);
  }
};

template <class Config>
using BackwardShared =
    WithStaging<BackwardLoads<Config>, Staging<Config::kType, Config::kDims.qk, Config::kTiles.consumers>,
                Config::kDims.qk == Config::kDims.v && Config::kGradients != Gradients::kDeltas>;

}  // namespace flash_ext::attention::sm90
