#include "attention/plan/short_plan.h"

#include "attention/plan/short_tiles.h"

namespace flash_ext::attention {

ShortPlan plan_short(const Problem& problem, const DeviceInfo& device, const KernelId& kernel,
                     bool backward) {
  const int length = max_of(problem.seqlen_q(), problem.seqlen_k());
  const bool fits =
      !problem.has_lengths_on_device() && problem.seqlen_k() > 0 && length <= ShortPlan::kLongest;
  // Backward takes a group's heads one after another, and adds a shared bias's gradient in any order.
  const bool fills_gpu = int64_t{problem.batch} * problem.heads_kv >= device.sm_count;
  // A bias that is the same for every key has a gradient of about 0, which a sum of dS would drown in noise.
  const bool needs_bias_pass = (problem.deterministic && problem.bias.is_shared()) || !problem.bias.axes.key;
  if (!fits || !fills_gpu || needs_bias_pass || !kernel.has(Pass::kShort)) return {};

  const bool narrow = max_of(problem.dims.qk, problem.dims.v) <= ShortPlan::kNarrowest;
  ShortPlan plan{problem.batch * (backward ? problem.heads_kv : problem.heads_q),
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
  return plan;
}

}  // namespace flash_ext::attention
