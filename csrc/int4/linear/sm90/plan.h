// How Hopper's fused linear layer is cut into CTAs.
#pragma once

#include "common/device_info.h"
#include "common/integer.h"
#include "int4/linear/sizes.h"

namespace flash_ext::linear::sm90 {

constexpr int kLeastTokens = 16, kMostTokens = 128;
constexpr int kConsumerRows = 64, kMostConsumers = 3, kMostSplits = 8;

// Few tokens leave registers for long steps, which need fewer barriers.
constexpr int step_columns_for(int tokens) { return tokens == kLeastTokens ? 256 : 128; }

struct Plan {
  int tokens;     // of a CTA: a power of two within those bounds
  int consumers;  // warpgroups, each with its own rows of the weight
  int splits;     // CTAs that share the columns. They are a cluster.

  constexpr int rows() const { return consumers * kConsumerRows; }
  constexpr int columns_per_split(int width) const {
    return round_up(ceil_div(width, splits), step_columns_for(tokens));
  }
};

// The kernel of mma.sync starts sooner, which decides for a few tokens on a small weight.
bool is_quicker_than_mma(const Sizes& sizes);

// For sizes that are all positive.
Plan make_plan(const Sizes& sizes, const DeviceInfo& device);

}  // namespace flash_ext::linear::sm90
