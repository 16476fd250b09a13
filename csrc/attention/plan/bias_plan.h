// How the kernels read a bias, and how backward makes its gradient.
#pragma once

#include "attention/model/workspace.h"
#include "common/device_info.h"

namespace flash_ext::attention {

struct BiasTablePlan {
  BiasTable table;  // but for its pointer
  Part memory;      // none, if a table would not pay

  static BiasTablePlan of(const Problem& problem, bool rows_are_queries, Workspace& workspace);
};

struct BiasPlan {
  static constexpr int kPassTile = 64;  // queries and keys

  enum class Way {
    kNone,
    kStored,  // by the launch that makes dK, where no two scores share an entry
    kSummed,  // by that launch too, into fp32 sums and in any order
    kPass,    // by a pass that makes dS again, in a fixed order (passes/bias_gradient.cu)
  };

  Way way;
  bool clears;  // the gradient or its sums, which the launch does not write in full
  int64_t entries;
  int copies;  // of the sums, each over a share of the batch; 0 if the gradient is written as it is
  Part sums;
  bool like_table = false;  // The sums are in the order of the table by keys.

  static BiasPlan of(const Problem& problem, const DeviceInfo& device, bool is_short, const BiasTable& by_key,
                     Workspace& workspace);
};

}  // namespace flash_ext::attention
