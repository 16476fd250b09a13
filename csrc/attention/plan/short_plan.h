// When a batch of short sequences takes the kernels made for it (mma/short_tile.cuh), and their shapes.
#pragma once

#include "attention/model/placement.h"
#include "attention/plan/plan.h"

namespace flash_ext::attention {

struct ShortPlan {
  static constexpr int kLongest = 64;
  static constexpr int kNarrowest = 32;  // It is built together with the width of 64.

  int ctas;  // 0 when the problem is not for these kernels
  int length;
  int width;
  bool sums_bias;  // a CTA adds up the gradient of a bias over its sequences, and stores it once
  Part entries = {}, any_left = {};  // for packed sequences, of which the tile kernels take the longer ones

  bool takes_all() const { return ctas > 0 && entries.bytes == 0; }
  ShortList list_in(char* workspace) const {
    return {entries.in<BlockPlace>(workspace), any_left.in<int>(workspace)};
  }
  void leave_rest_to(LaunchPlan& launch) const;
};

// Both passes of a call make the same choice, since the tile kernels' backward relies on their own forward.
ShortPlan plan_short(const Problem& problem, const DeviceInfo& device, const KernelId& kernel, bool backward,
                     Workspace& workspace);

}  // namespace flash_ext::attention
