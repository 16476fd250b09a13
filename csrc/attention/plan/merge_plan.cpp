#include "attention/plan/merge_plan.h"

namespace flash_ext::attention {

MergePlan MergePlan::of(const Problem& problem, const DeviceInfo& device, SplitSizes sizes,
                        bool counted_on_device, Workspace& workspace) {
  constexpr int kTeamsPerSm = 32, kCtasPerSm = 8;
  const int most_teams = problem.dims.v > kWidestSlice ? 8 : 16;  // that a CTA has threads for
  MergePlan plan{};
  plan.parts = {sizes.queries, sizes.records, nullptr, nullptr, nullptr, nullptr};
  const int64_t rows = int64_t{problem.heads_q} * sizes.queries * sizes.records;
  if (rows <= kCtasPerSm * device.sm_count) {
    // A CTA for each row. More teams help only while all are resident.
    plan.ctas = static_cast<int>(rows);
    plan.teams = min_of(kTeamsPerSm * device.sm_count / plan.ctas,
                        min_of(ceil_div(sizes.parts_per_record, kPartsAtOnce), most_teams));
  } else {
    plan.teams = most_teams / 2;
    plan.ctas = kTeamsPerSm * device.sm_count / plan.teams;
  }
  plan.records_used = workspace.reserve<int>(counted_on_device);
  plan.records = workspace.reserve<SplitQueries>(sizes.records);
  plan.stats = workspace.reserve<PartStats>(sizes.lines * problem.heads_q);
  plan.values = workspace.reserve<float>(sizes.lines * problem.heads_q * problem.dims.v);
  return plan;
}

}  // namespace flash_ext::attention
