#include "attention/plan/backward_plan.h"

#include <algorithm>

namespace flash_ext::attention {
namespace {

// Few keys or few KV heads give too few key blocks to keep the SMs busy. Splitting their queries helps, at
// the price of fp32 partial sums, whose memory stays bounded because this happens only below a few waves.
int choose_splits(const Problem& problem, const DeviceInfo& device, BlockShape shape) {
  constexpr int kMaxWaves = 4;
  constexpr int kOverheadSteps = 8;  // what a split's partial sums cost, counted in steps
  const int64_t items = int64_t{problem.batch} * problem.heads_kv * ceil_div(problem.seqlen_k(), shape.rows);
  if (items == 0) return 1;
  const Band band = problem.band.transposed();
  const int64_t longest_steps =
      int64_t{problem.group_size()} *
      std::max(band.tiles_for({0, shape.rows}, shape.cols).count,
               band.tiles_for({band.rows - shape.rows, band.rows}, shape.cols).count);

  const auto cost_of = [&](int64_t splits) {
    // Under a mask, blocks are half as long on average, and two of them share a wave.
    const int64_t waves = ceil_div<int64_t>(items * splits, device.sm_count * (band.is_full() ? 1 : 2));
    return waves * (ceil_div(longest_steps, splits) + (splits > 1 ? kOverheadSteps : 0));
  };
  int best = 1;
  for (int splits = 2; items * splits <= kMaxWaves * device.sm_count && splits <= longest_steps; ++splits) {
    if (cost_of(splits) * 11 < cost_of(best) * 10) best = splits;
  }
  return best;
}

// How many keys a query sees.
int64_t typical_keys(const Problem& problem) {
  const Range seen = problem.band.seen_by(problem.seqlen_q() / 2);
  // Packed lengths vary, and the long sequences have most of the work.
  const int64_t length = problem.packed ? int64_t{problem.seqlen_k()} * 3 / 2 / std::max(problem.sequences, 1)
                                        : problem.seqlen_k();
  return std::min<int64_t>(seen.end - seen.begin, length);
}

// Two products fewer, but dQ has to be cleared, summed in fp32 and rounded, in an order that
// varies. That pays when a query sees enough keys.
bool should_sum_dq(const Problem& problem, const KernelId& kernel) {
  const bool can = kernel.family == Family::kSm90
                       ? can_sum_dq(kernel.dims, problem.tier)
                       : mma::can_sum_dq(kernel.family, kernel.dims, mma::tier_of(problem));
  if (!can || problem.deterministic) return false;
  const int64_t keys = typical_keys(problem);
  // Slower products and the general tier's work on each score outweigh the passes sooner.
  if (kernel.family != Family::kSm90 || problem.tier != Tier::kPlain) return keys >= 256;
  return keys >= (kernel.dims.qk <= 96 ? 544 : kernel.dims.qk == 128 ? 768 : 1536);
}

Cut cut_of(const Problem& problem, BlockShape shape, bool rows_are_queries, int splits = 1) {
  const int rows = rows_are_queries ? problem.seqlen_q() : problem.seqlen_k();
  return {rows_are_queries, 0, rows_are_queries ? 1 : splits,
          problem.packed ? most_packed_blocks(problem, rows, shape.rows) : 0};
}

void add_launch_for_deltas(BackwardPlan& plan, const Problem& problem, const DeviceInfo& device,
                           BlockShape shape) {
  if (problem.seqlen_k() == 0) return;
  Workspace& workspace = plan.workspace;
  plan.deltas = {plan_launch(problem, device, shape, cut_of(problem, shape, true), workspace),
                 Gradients::kDeltas};
  plan.deltas.has_work = plan.parts.any_sensitive = workspace.reserve<int>(1);
  plan.parts.sensitive =
      workspace.reserve<bool>(int64_t{problem.batch} * problem.heads_q * problem.seqlen_q());
}

BackwardPlan plan_tiles(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
  const bool hopper = kernel.family == Family::kSm90;
  const auto plan = [&](auto... gradients) {
    const auto shape_for = [&](Gradients made) -> BlockShape {
      if (hopper) return backward_tiles(kernel.dims, problem.tier, made);
      return mma::backward_tiles(kernel.family, kernel.dims, mma::tier_of(problem), made);
    };
    BackwardPlan result =
        plan_backward(problem, device, {BackwardLaunch{gradients, shape_for(gradients)}...});
    add_launch_for_deltas(result, problem, device, shape_for(Gradients::kDeltas));
    return result;
  };
  const bool together = hopper ? makes_dk_and_dv_together(kernel.dims)
                               : mma::makes_dk_and_dv_together(kernel.family, kernel.dims);
  if (should_sum_dq(problem, kernel)) {
    return together ? plan(Gradients::kAll) : plan(Gradients::kValue, Gradients::kQueryAndKey);
  }
  if (together) return plan(Gradients::kQuery, Gradients::kKeyAndValue);
  return plan(Gradients::kQuery, Gradients::kKey, Gradients::kValue);
}

BackwardPlan plan_one_launch(const Problem& problem, const ShortPlan& launch) {
  BackwardPlan plan{};
  plan.short_launch = launch;
  const int64_t queries = int64_t{problem.batch} * problem.heads_q * problem.seqlen_q();
  plan.parts.sink_shares = plan.workspace.reserve<float>(problem.has_sinks ? queries : 0);
  return plan;
}

}  // namespace

BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device,
                           std::initializer_list<BackwardLaunch> launches) {
  const BackwardLaunch& last = *(launches.end() - 1);
  BackwardPlan plan{};
  plan.sums_in_fours = last.shape.traits.adds_dq_in_fours;
  plan.splits = last.gradients == Gradients::kQuery ? 1 : choose_splits(problem, device, last.shape);
  plan.parts = BackwardParts::of(problem, plan.splits, sums_dq(last.gradients), plan.workspace);
  for (const auto& [gradients, shape] : launches) {
    Cut cut = cut_of(problem, shape, holds_queries(gradients), plan.splits);
    cut.overlaps_previous = shape.traits.overlaps_launches && plan.launch_count > 0;
    plan.launches[plan.launch_count++] = {plan_launch(problem, device, shape, cut, plan.workspace),
                                          gradients};
  }
  Problem every_query = problem;
  every_query.has_key_range = every_query.has_mask = false;
  const BlockShape pass_shape(kPassRows);
  plan.passes =
      plan_launch(every_query, device, pass_shape, cut_of(problem, pass_shape, true), plan.workspace);
  return plan;
}

BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
  const ShortPlan short_launch = plan_short(problem, device, kernel, true);
  BackwardPlan plan =
      short_launch.ctas > 0 ? plan_one_launch(problem, short_launch) : plan_tiles(problem, device, kernel);
  if (short_launch.ctas > 0 || holds_queries(plan.launches[0].gradients))
    plan.bias_by_query = BiasTablePlan::of(problem, device, true, plan.workspace);
  if (short_launch.ctas == 0) plan.bias_by_key = BiasTablePlan::of(problem, device, false, plan.workspace);
  plan.bias = BiasPlan::of(problem, device, short_launch.ctas > 0, plan.workspace);
  return plan;
}

}  // namespace flash_ext::attention
