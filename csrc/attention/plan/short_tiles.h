// The shapes of the kernels for short sequences.
#pragma once

#include "attention/plan/mma_tiles.h"

namespace flash_ext::attention {

// As many warps as the accumulators leave registers for, since only their number hides the wait for memory.
constexpr mma::Tiles short_tiles(int length, int width, bool backward) {
  const int registers = backward ? 56 + length + 3 * width / 2 : 48 + length / 2 + width / 2;
  const int warps = length / 16, warps_per_sm = max_of(2048 / registers / 4 * 4, 8);
  return {warps, 16, length, 1, 0, min_of(warps_per_sm / warps, 16)};
}

}  // namespace flash_ext::attention
