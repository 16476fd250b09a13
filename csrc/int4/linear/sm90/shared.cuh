// What the roles of Hopper's fused linear layer have in common: its arguments and its shared memory.
#pragma once

#include "hopper/cluster.cuh"
#include "hopper/tensor_map_encoder.h"
#include "int4/linear/scales.cuh"

namespace flash_ext::linear::sm90 {

struct Params {
  CUtensorMap x, codes;
  Problem problem;
  Plan plan;
  Groups groups;
  int columns_per_split;
  // TMA is slow to fill rows past the end of x. So a tile that x cannot fill is loaded in part, and its other
  // sums mean nothing. Else the last tile starts early, with tokens of the one before.
  int loaded_tokens;
};

constexpr int kWarpRows = 16;
constexpr int kChunkColumns = 32;      // 16 bytes of codes, which have one scale
constexpr int kColumnsPerElement = 4;  // of the map of codes, whose elements have 16 bits

// A CTA's share of the product. The last splits may have no columns.
struct Share {
  int first_token, first_column, end_column, first_row, first_loaded_token;

  FLASH_EXT_DEVICE explicit Share(const Params& p)
      : first_token(blockIdx.z * p.plan.tokens),
        first_column(blockIdx.y * p.columns_per_split),
        end_column(min(first_column + p.columns_per_split, p.problem.sizes.width)),
        first_row(blockIdx.x * p.plan.rows()),
        first_loaded_token(min(first_token, p.problem.sizes.tokens - p.loaded_tokens)) {}
};

template <DType kType_, int kTokens_>
struct Shared {
  static constexpr DType kType = kType_;
  static constexpr int kTokens = kTokens_;
  static constexpr Room kRoom = room_for(kTokens);
  static constexpr int kStepColumns = kRoom.step_columns, kStages = kRoom.stages;
  static constexpr int kMostRows = kRoom.most_consumers * kConsumerRows, kMostWarps = kMostRows / kWarpRows;
  static constexpr int kRowChunks = kStepColumns / kChunkColumns;
  using XTile = SharedTile<kType, kTokens, kStepColumns>;

  struct Stage {
    XTile x;
    uint4 codes[kMostRows][kRowChunks];
  };

  // Where TMA's swizzle puts a row's chunk.
  static FLASH_EXT_DEVICE int place_of_chunk(int row, int chunk) {
    return chunk ^ (row * kRowChunks / 8 % kRowChunks);
  }

  union {
    Stage stages[kStages];
    SumsInbox<kTokens> inboxes[kMostWarps + kRoom.most_splits];  // at the end; see add_splits
  };
  ScaleWindow<kWarpRows> scales[kMostWarps];
  RingBarriers<kStages> ring;
  Barrier sums_landed[kMostWarps];  // a warp waits here for the other splits' sums
};

// A CTA asks for over half of an SM's shared memory, or two could share an SM while others stand idle.
template <class Shared>
constexpr int kSharedBytes = max_of<int>(sizeof(Shared), 116 * 1024);

}  // namespace flash_ext::linear::sm90
