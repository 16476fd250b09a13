#include "attention/plan/short_plan.h"

#include "attention/plan/short_tiles.h"

namespace flash_ext::attention {

namespace {

// Packed lengths vary, so the kernel is one that holds twice their mean, if there is such a one.
int length_to_hold(const Problem& problem) {
  const int length = max_of(problem.seqlen_q(), problem.seqlen_k());
  if (!problem.packed) return length;
  const int mean = ceil_div(length, max_of(problem.sequences, 1));
  // The tile kernels fill their blocks with the heads of a group, and so catch up sooner.
  const bool is_still_worthwhile = mean <= ShortPlan::kLongest && problem.group_size() == 1;
  return is_still_worthwhile ? min_of(2 * mean, int{ShortPlan::kLongest}) : 2 * min_of(mean, kMaxLength / 2);
}

}  // namespace

void ShortPlan::leave_rest_to(LaunchPlan& launch) const {
  if (entries.bytes == 0) return;
  launch.schedule.longest_short = length;
  if (launch.has_work.bytes == 0) launch.has_work = any_left;
}

ShortPlan plan_short(const Problem& problem, const DeviceInfo& device, const KernelId& kernel, bool backward,
                     Workspace& workspace) {
  const int length = length_to_hold(problem);
  const bool fits = problem.source == KeySource::kTensors && problem.num_splits == 0 &&
                    problem.block_size == 0 && problem.seqlen_k() > 0 && length <= ShortPlan::kLongest &&
                    int64_t{problem.sequences} * problem.heads_q <= kMaxLength;
  // Backward takes a group's heads one after another, and adds a shared bias's gradient in any order.
  const bool fills_gpu = int64_t{problem.sequences} * problem.heads_kv >= device.sm_count;
  // A bias that is the same for every key has a gradient of about 0, which a sum of dS would drown in noise.
  const bool needs_bias_pass = (problem.deterministic && problem.bias.is_shared()) || !problem.bias.axes.key;
  if (!fits || !fills_gpu || needs_bias_pass || !kernel.has(Pass::kShort)) return {};

  const bool narrow = max_of(problem.dims.qk, problem.dims.v) <= ShortPlan::kNarrowest;
  ShortPlan plan{problem.sequences * (backward ? problem.heads_kv : problem.heads_q),
                 length <= 16   ? 16
                 : length <= 32 ? 32
                                : ShortPlan::kLongest,
                 narrow ? ShortPlan::kNarrowest : kernel.dims.qk, false};
  plan.sums_bias =
      backward && problem.bias.is_trained && !problem.bias.axes.batch && problem.group_size() == 1;
  if (plan.sums_bias) {
    const int resident = device.sm_count * short_tiles(plan.length, plan.width, true).ctas_per_sm;
    plan.ctas = clamped(resident / problem.heads_kv, 1, problem.batch) * problem.heads_kv;
  }
  if (problem.packed) {
    plan.entries = workspace.reserve<BlockPlace>(problem.sequences);
    plan.any_left = workspace.reserve<int>(1);
  }
  return plan;
}

}  // namespace flash_ext::attention
