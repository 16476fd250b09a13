#include "attention/plan/backward_plan.h"

#include <utility>

#include "attention/plan/chunks.h"

namespace flash_ext::attention {
namespace {

BlockShape shape_of(const Problem& problem, const KernelId& kernel, Gradients gradients) {
  if (takes_thin_blocks(problem, kernel) && gradients != Gradients::kDeltas)
    return thin_backward_tiles(kernel.dims, gradients);
  if (kernel.family == Family::kSm90) return backward_tiles(kernel.dims, problem.tier, gradients);
  return mma::backward_tiles(kernel.family, kernel.dims, mma::tier_of(problem), gradients);
}

// Sums of dQ are added in an order that varies. One block of keys makes none.
bool may_sum_dq(const Problem& problem, const KernelId& kernel) {
  if (kernel.family != Family::kSm90)
    return !problem.deterministic && mma::can_sum_dq(kernel.family, kernel.dims, mma::tier_of(problem));
  return can_sum_dq(kernel.dims, problem.tier) && !takes_thin_blocks(problem, kernel) &&
         (!problem.deterministic || problem.seqlen_k() <= shape_of(problem, kernel, Gradients::kAll).rows);
}

std::vector<BackwardLaunch> launches_of(const Problem& problem, const KernelId& kernel, bool sums) {
  const auto of = [&](auto... gradients) {
    return std::vector<BackwardLaunch>{{gradients, shape_of(problem, kernel, gradients)}...};
  };
  const bool together = kernel.family == Family::kSm90
                            ? makes_dk_and_dv_together(kernel.dims)
                            : mma::makes_dk_and_dv_together(kernel.family, kernel.dims);
  if (sums && !together && kernel.family == Family::kSm90)
    return of(Gradients::kValue, Gradients::kQueryAndKey);
  if (sums) return of(Gradients::kAll);
  return together ? of(Gradients::kQuery, Gradients::kKeyAndValue)
                  : of(Gradients::kQuery, Gradients::kKey, Gradients::kValue);
}

struct Choice {
  std::vector<BackwardLaunch> launches;
  int splits;
  double time;

  Choice(const Problem& problem, const DeviceInfo& device, HeadDims dims, std::vector<BackwardLaunch> given,
         bool may_split)
      : launches(std::move(given)) {
    const BackwardCost cost(problem, device, dims, launches);
    splits = may_split ? cost.best_splits() : 1;
    time = cost.time(splits);
  }
};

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
  plan.short_launch.leave_rest_to(plan.deltas);
  plan.parts.sensitive =
      workspace.reserve<bool>(int64_t{problem.batch} * problem.heads_q * problem.seqlen_q());
}

void add_passes(BackwardPlan& plan, const Problem& problem, const DeviceInfo& device) {
  Problem every_query = problem;
  every_query.has_key_range = every_query.has_mask = false;
  const BlockShape shape(kPassRows);
  plan.passes = plan_launch(every_query, device, shape, cut_of(problem, shape, true), plan.workspace);
  plan.short_launch.leave_rest_to(plan.passes);
}

void plan_launches(BackwardPlan& plan, const Problem& problem, const DeviceInfo& device,
                   const Choice& choice) {
  const BackwardLaunch& last = choice.launches.back();
  plan.sums_in_fours = last.shape.traits.adds_dq_in_fours;
  plan.splits = choice.splits;
  const bool sums = sums_dq(last.gradients);
  const int most_unsummed_keys = sums && last.shape.traits.stores_lone_dq ? last.shape.rows : -1;
  plan.parts = BackwardParts::of(problem, plan.splits, sums, most_unsummed_keys, plan.workspace);
  for (const auto& [gradients, shape] : choice.launches) {
    Cut cut = cut_of(problem, shape, holds_queries(gradients), plan.splits);
    cut.overlaps_previous = shape.traits.overlaps_launches && !plan.launches.empty();
    plan.launches.push_back({plan_launch(problem, device, shape, cut, plan.workspace), gradients});
    plan.short_launch.leave_rest_to(plan.launches.back());
  }
  add_passes(plan, problem, device);
}

void plan_chunks(BackwardPlan& plan, const Problem& problem, const DeviceInfo& gpu, const KernelId& kernel,
                 const Chunking& chunking) {
  Workspace& workspace = plan.workspace;
  plan.splits = 1;
  plan.parts = BackwardParts::of(problem, 1, false, -1, workspace);
  plan.parts.stored = chunking.reserve(problem, kernel.dims, workspace);
  const int64_t first_ticket = workspace.bytes;
  chunking.for_each(problem, [&](const Chunk& chunk) {
    const auto add = [&](Gradients gradients, const DeviceInfo& device, int splits) {
      const Cut cut{holds_queries(gradients), 0, splits, 0, false, &chunk};
      const BlockShape shape = shape_of(problem, kernel, gradients);
      plan.launches.push_back({plan_launch(problem, device, shape, cut, workspace), gradients, chunk});
    };
    add(Gradients::kQueryAndScores, as_seen_by(kernel, gpu), 1);
    add(Gradients::kKeyAndValueFromScores, gpu, results_from_scores(kernel.dims));
  });
  plan.tickets_of_chunks = {first_ticket, workspace.bytes - first_ticket};
  add_passes(plan, problem, as_seen_by(kernel, gpu));
}

void plan_tiles(BackwardPlan& plan, const Problem& problem, const DeviceInfo& gpu, const KernelId& kernel) {
  const DeviceInfo device = as_seen_by(kernel, gpu);
  // Adding the splits' sums would overwrite the gradients of short sequences.
  const bool may_split = plan.short_launch.ctas == 0;
  Choice best(problem, device, kernel.dims, launches_of(problem, kernel, false), may_split);
  if (may_sum_dq(problem, kernel)) {
    Choice summed(problem, device, kernel.dims, launches_of(problem, kernel, true), may_split);
    if (summed.time < best.time) best = std::move(summed);
  }
  constexpr double kWorthTheMemory = 0.95;
  const std::optional<Chunking> chunking = Chunking::best(problem, gpu, kernel);
  if (chunking && chunking->time < kWorthTheMemory * best.time) {
    plan_chunks(plan, problem, gpu, kernel, *chunking);
  } else {
    plan_launches(plan, problem, device, best);
  }
  add_launch_for_deltas(plan, problem, device, shape_of(problem, kernel, Gradients::kDeltas));
}

void plan_one_launch(BackwardPlan& plan, const Problem& problem) {
  const int64_t queries = int64_t{problem.batch} * problem.heads_q * problem.seqlen_q();
  plan.parts.sink_shares = plan.workspace.reserve<float>(problem.has_sinks ? queries : 0);
}

}  // namespace

BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, HeadDims dims,
                           const std::vector<BackwardLaunch>& launches) {
  BackwardPlan plan{};
  plan_launches(plan, problem, device, {problem, device, dims, launches, true});
  return plan;
}

BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& gpu, const KernelId& kernel) {
  const DeviceInfo device = as_seen_by(kernel, gpu);
  BackwardPlan plan{};
  plan.short_launch = plan_short(problem, device, kernel, true, plan.workspace);
  const bool is_short = plan.short_launch.takes_all();
  is_short ? plan_one_launch(plan, problem) : plan_tiles(plan, problem, gpu, kernel);
  if (is_short || holds_queries(plan.launches[0].gradients))
    plan.bias_by_query = BiasTablePlan::of(problem, true, plan.workspace);
  if (!is_short && !plan.stores_scores())
    plan.bias_by_key = BiasTablePlan::of(problem, false, plan.workspace);
  plan.bias = BiasPlan::of(problem, device, is_short, plan.bias_by_key.table, plan.workspace);
  return plan;
}

}  // namespace flash_ext::attention
