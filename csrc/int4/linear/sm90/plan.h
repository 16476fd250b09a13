// How Hopper's fused linear layer is cut into CTAs.
#pragma once

#include "common/device_info.h"
#include "common/integer.h"
#include "int4/linear/sizes.h"

namespace flash_ext::linear::sm90 {

constexpr int kLeastTokens = 8, kManyTokens = 128, kMostTokens = 256;
constexpr int kConsumerRows = 64;

// What registers and shared memory allow a CTA, which depends on its tokens.
struct Room {
  int step_columns, stages, most_consumers, most_splits;
};

constexpr Room room_for(int tokens) {
  if (tokens <= 16) return {256, 4, 3, 8};  // Long steps need fewer barriers.
  if (tokens == kMostTokens) return {128, 3, 2, 4};
  return {128, 4, 3, 8};
}

struct Plan {
  int tokens;     // of a CTA: a power of two within those bounds
  int consumers;  // warpgroups, each with its own rows of the weight
  int splits;     // CTAs that share the columns. They are a cluster.

  constexpr int rows() const { return consumers * kConsumerRows; }
  constexpr int columns_per_split(int width) const {
    return round_up(ceil_div(width, splits), room_for(tokens).step_columns);
  }
};

// The kernel of mma.sync starts sooner, which decides for a few tokens on a small weight.
bool is_quicker_than_mma(const Sizes& sizes);

// For sizes that are all positive.
Plan make_plan(const Sizes& sizes, const DeviceInfo& device);

}  // namespace flash_ext::linear::sm90
