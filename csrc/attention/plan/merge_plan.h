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
                      bool counted_on_device, Workspace& workspace) {
    constexpr int kMostTeams = 16, kTeamsPerSm = 32, kCtasPerSm = 8;
    MergePlan plan{};
    plan.parts = {sizes.queries, sizes.records, nullptr, nullptr, nullptr, nullptr};
    const int64_t rows = int64_t{problem.heads_q} * sizes.queries * sizes.records;
    if (rows <= kCtasPerSm * device.sm_count) {
      // A CTA for each row. More teams help only while all are resident.
      plan.ctas = static_cast<int>(rows);
      plan.teams = min_of(kTeamsPerSm * device.sm_count / plan.ctas,
                          min_of(ceil_div(sizes.parts_per_record, kPartsAtOnce), kMostTeams));
    } else {
      plan.teams = kMostTeams / 2;
      plan.ctas = kTeamsPerSm * device.sm_count / plan.teams;
    }
    plan.records_used = workspace.reserve<int>(counted_on_device);
    plan.records = workspace.reserve<SplitQueries>(sizes.records);
    plan.stats = workspace.reserve<PartStats>(sizes.lines * problem.heads_q);
    plan.values = workspace.reserve<float>(sizes.lines * problem.heads_q * problem.dims.v);
    return plan;
  }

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
