// The memory for the parts of split keys, and the shape of the launch that merges them.
#pragma once

#include "attention/model/parts.h"
#include "attention/model/workspace.h"
#include "common/device_info.h"

namespace flash_ext::attention {

// Upper bounds for a launch.
struct SplitSizes {
  int records;
  int64_t lines;
  int parts_per_record;
  int queries;  // of a record
};

struct MergePlan {
  static constexpr int kPartsAtOnce = 4;  // that a team of threads reads

  Parts parts;  // but for its pointers
  int ctas;     // 0 when nothing is split
  int teams;    // of a CTA, each as wide as a head
  Part records_used, records, stats, values;

  // With `counted_on_device`, the pass that places the blocks says how many records there are.
  static MergePlan of(const Problem& problem, const DeviceInfo& device, SplitSizes sizes,
                      bool counted_on_device, Workspace& workspace);

  Parts parts_in(char* workspace) const {
    return {parts.most_queries,
            parts.record_count,
            records_used.in<int>(workspace),
            records.in<SplitQueries>(workspace),
            stats.in<PartStats>(workspace),
            values.in<float>(workspace)};
  }
};

}  // namespace flash_ext::attention
