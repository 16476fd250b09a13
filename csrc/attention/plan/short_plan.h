// When a batch of short sequences takes the kernels made for it (mma/short_tile.cuh), and their shapes.
#pragma once

#include "attention/plan/plan.h"

namespace flash_ext::attention {

struct ShortPlan {
  static constexpr int kLongest = 64;
  static constexpr int kNarrowest = 32;  // It is built together with the width of 64.

  int ctas;  // 0 when the problem is not for these kernels
  int length;
  int width;
  bool sums_bias;  // a CTA adds up the gradient of a bias over its sequences, and stores it once
};

// Both passes of a call make the same choice, since the tile kernels' backward relies on their own forward.
ShortPlan plan_short(const Problem& problem, const DeviceInfo& device, const KernelId& kernel, bool backward);

}  // namespace flash_ext::attention
