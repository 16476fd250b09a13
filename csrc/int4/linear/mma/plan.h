// How the fused linear layer of mma.sync is cut into CTAs, and where a CTA keeps things in shared memory.
#pragma once

#include <cstdint>

#include "common/device_info.h"
#include "common/integer.h"
#include "int4/linear/sizes.h"

namespace flash_ext::linear::mma {

constexpr int kTileTokens = 8, kMaxTokenTiles = 8;

// A squad is four warps that share 32 of the weight's rows. Each warp takes a quarter of a step's columns.
constexpr int kSquadRows = 32, kSquadWarps = 4, kSquadThreads = 32 * kSquadWarps;
constexpr int kMaxStages = 3;  // More only delay the first step.

// Few tokens leave room for long steps, which need fewer barriers.
constexpr int step_columns_for(int token_tiles) { return token_tiles <= 2 ? 512 : 256; }

// The sums of the most tokens need more registers than 512 threads get.
constexpr int max_squads_for(int token_tiles) { return token_tiles < kMaxTokenTiles ? 4 : 3; }

struct Plan {
  int token_tiles;   // of a CTA: 1, 2, 4 or 8
  int step_columns;  // 256 or 512
  int squads;        // of a CTA
  int stages;        // steps that shared memory holds, from 2 on
  int splits;        // CTAs that share a sum. Several leave fp32 parts, which a second kernel adds.

  constexpr int rows() const { return squads * kSquadRows; }
  constexpr int tokens() const { return token_tiles * kTileTokens; }
  constexpr int table_bytes() const {
    return 2 * squads * kWindowGroups * window_line(kSquadRows) * 4;
  }  // two windows of scales
  constexpr int x_bytes() const { return tokens() * step_columns * 2; }
  constexpr int stage_bytes() const { return x_bytes() + rows() * step_columns / 2; }
  // At the end each warp's sums take the stages' place, a token to a line. The padding spreads the banks.
  constexpr int sums_line() const { return rows() + 4; }
  constexpr int sums_bytes() const { return kSquadWarps * tokens() * sums_line() * 4; }
  constexpr int smem_bytes() const { return table_bytes() + max_of(stages * stage_bytes(), sums_bytes()); }
};

// For sizes that are all positive.
Plan make_plan(const Sizes& sizes, const DeviceInfo& device);

}  // namespace flash_ext::linear::mma
