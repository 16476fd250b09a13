// What the roles of the Hopper forward kernel have in common: its arguments and its shared memory.
#pragma once

#include "attention/model/forward_params.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/eight_bit_softmax.cuh"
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
  Range clear;    // positions known to need no mask
  int position;   // of the first tile to compute
  int real_rows;  // from the consumer's first to the sequence's end, in the kernels for slices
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

// A type for each operand, in shared memory and in a consumer's registers.
template <class Config, bool kEightBits = Config::kTiles.eight_bits>
struct ForwardOperands {
  using QTile = SharedTile<Config::kType, kWarpgroupRows, Config::kDims.qk>;
  using KTile = SharedTile<Config::kType, Config::kTiles.cols, Config::kDims.qk>;
  using VTile = SharedTile<Config::kType, Config::kTiles.cols, Config::kDims.v>;
  using Scores = Accumulator<Config::kTiles.cols>;
  using Weights = RegisterOperand<Config::kType, Config::kTiles.cols>;
  using Output = Accumulator<Config::kDims.v>;
  using Softmax = OnlineSoftmax<2>;
};

template <class Config>
struct ForwardOperands<Config, true> {
  using QTile = SharedCodes<QueryCodes>;
  using KTile = SharedCodes<KeyAndValueCodes>;
  using VTile = ValueCodes;
  using Scores = EightBitScores;
  using Weights = EightBitWeights;
  using Output = EightBitOutput;
  using Softmax = EightBitSoftmax;
};

// Config gives kType, kDims (of a slice), kTier, kFlexible, kCaps and kTiles.
template <class Config>
struct ForwardLoads {
  static constexpr Tiles kTiles = Config::kTiles;
  using QTile = typename ForwardOperands<Config>::QTile;
  using KTile = typename ForwardOperands<Config>::KTile;
  using VTile = typename ForwardOperands<Config>::VTile;
  static constexpr bool kValuesInKeys = kTiles.reads_values_in_keys();
  static constexpr int kVStages = kValuesInKeys ? kTiles.qk_stages : kTiles.v_stages;

  QTile q[kTiles.consumers][kTiles.row_stages];
  KTile k[kTiles.qk_stages];
  std::conditional_t<kValuesInKeys, char, VTile> v[kVStages];
  ScoreMailbox<kTiles.slices, kTiles.cols> mail[4 * kTiles.consumers];  // by warp
  Tile tiles[kTiles.qk_stages];                                         // where each stage of K lies
  BlockRing<kTiles.row_stages, kTiles.slices> blocks;
  // By block, since it is needed after the queries have been handed back.
  std::conditional_t<kTiles.eight_bits, LeftOutOfCodes, char> left_out[decltype(blocks)::kSlots]
                                                                      [kTiles.consumers];
  ForwardTask tasks[kTiles.consumers][kTiles.row_stages];
  RingBarriers<kTiles.row_stages> q_ring[kTiles.consumers];
  RingBarriers<kTiles.qk_stages> k_ring;
  RingBarriers<kVStages> v_ring;
  TileRequests requests;

  FLASH_EXT_DEVICE void init_barriers() {
    for (auto& ring : q_ring) ring.init(4);
    k_ring.init(4 * kTiles.consumers);
    v_ring.init(4 * kTiles.consumers);
    if constexpr (Config::kFlexible) requests.ring.init(kValuesInKeys ? 1 : 2);
    for (auto& box : mail) box.init_barriers();
  }

  // Where the values come with the keys, they are read from the keys' buffers, and under their barriers.
  FLASH_EXT_DEVICE auto& ring_of_values() {
    if constexpr (kValuesInKeys) {
      return k_ring;
    } else {
      return v_ring;
    }
  }
  FLASH_EXT_DEVICE const auto& values(int stage) const {
    if constexpr (kTiles.eight_bits) {
      return k[stage].values;
    } else if constexpr (kValuesInKeys) {
      return k[stage].template columns<Config::kDims.v>(0);
    } else {
      return v[stage];
    }
  }
};

template <class Config>
using ForwardShared =
    WithStaging<ForwardLoads<Config>, Staging<Config::kType, Config::kDims.v, Config::kTiles.consumers>>;

}  // namespace flash_ext::attention::sm90
