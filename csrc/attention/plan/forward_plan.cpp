#include "attention/plan/forward_plan.h"

namespace flash_ext::attention {
namespace {

// For one KV head. A packed sequence's last block is mostly empty, since many are short.
double blocks_with(const Problem& problem, int block_rows, int pair_shift) {
  const int queries = block_rows >> pair_shift;
  const double blocks = problem.packed ? 1.0 * problem.seqlen_q() / queries + 0.75 * problem.sequences
                                       : ceil_div(problem.seqlen_q(), queries);
  return blocks * ceil_div(problem.group_size(), 1 << pair_shift);
}

// Heads share a block where that saves a tenth of the blocks. Dropout draws for adjacent queries together.
int choose_pair_shift(const Problem& problem, int block_rows) {
  if (problem.has_dropout) return 0;
  // With a fixed number of splits, the choice must not depend on the batch.
  const bool by_group_alone = problem.packed && problem.num_splits > 0;
  int best = 0;
  for (int shift = 1; shift <= Pairing::kMostShift && 1 << (shift - 1) < problem.group_size(); ++shift) {
    if (block_rows % (1 << shift) != 0 || problem.seqlen_q() > kMaxLength >> (shift + 1)) break;
    const double to_beat = blocks_with(problem, block_rows, best) * (best == 0 ? 0.9 : 1);
    if (by_group_alone ? problem.group_size() % (1 << shift) == 0
                       : blocks_with(problem, block_rows, shift) < to_beat)
      best = shift;
  }
  return best;
}

// Under a narrow window three consumers skip different tiles, and with turns each would wait through its own.
bool should_take_turns(const Band& band, BlockShape shape) {
  const bool narrow_window = band.lo > 1 - band.rows && int64_t{band.hi} - band.lo <= 512;
  return !narrow_window || shape.rows <= 128;
}

// With the lengths on the host, every block is split alike.
SplitSizes split_dense(const Problem& problem, const SplitRule& rule, Cut& cut) {
  const float share = rule.best_share([&](float each) {
    LaunchWork total{};
    total.add(rule.work_of(problem.band, each), problem.batch);
    return total;
  });
  cut.splits = rule.splits_of(problem.band, share);
  const int blocks = problem.batch * ceil_div(problem.seqlen_q(), rule.block_queries);
  return {blocks, cut.splits > 1 ? int64_t{blocks} * cut.splits : 0, cut.splits, 0};
}

// Splitting costs a launch and a workspace even where the device then decides against it. Sequences that have
// about as many queries as keys never need it once they fill the GPU.
bool may_split(const Problem& problem, const SplitRule& rule) {
  constexpr int kLeastTiles = 8;
  const Range keys = problem.band.seen_by_any({0, problem.seqlen_q()});
  if (keys.end - keys.begin < kLeastTiles * rule.tile_cols) return false;
  const int64_t least_items = int64_t{problem.seqlen_q() / rule.block_queries} * rule.heads_kv * rule.members;
  return problem.source == KeySource::kCache || problem.seqlen_k() / 2 > problem.seqlen_q() ||
         least_items < 2 * rule.resident_ctas;
}

// Otherwise the device splits each sequence as it sees fit, within these bounds.
SplitSizes split_on_device(const Problem& problem, const SplitRule& rule, int least_queries, Cut& cut) {
  const int blocks = problem.packed
                         ? most_packed_blocks(problem, problem.seqlen_q(), rule.block_queries, least_queries)
                         : problem.batch * ceil_div(problem.seqlen_q(), rule.block_queries);
  if (rule.fixed > 0) {
    cut.slots = blocks * rule.fixed;
    return {blocks, rule.fixed > 1 ? cut.slots : 0, rule.fixed, 0};
  }
  const int parts = may_split(problem, rule) && rule.most_parts() > 1 ? rule.most_parts() : 0;
  cut.slots = blocks + parts;
  return {min_of(blocks, parts / 2), parts, parts, 0};
}

// For the sequences that have at least `least_queries`.
void plan_tiles(ForwardPlan& plan, const Problem& problem, const DeviceInfo& device, BlockShape shape,
                int least_queries) {
  Cut cut{true, choose_pair_shift(problem, shape.rows)};
  plan.rule = {device.sm_count * shape.ctas_per_sm,
               problem.heads_kv,
               ceil_div(problem.group_size(), 1 << cut.pair_shift),
               shape.rows >> cut.pair_shift,
               shape.cols,
               min_of(problem.num_splits, kMostSplits)};
  const bool on_device = problem.has_lengths_on_device();
  SplitSizes sizes = on_device ? split_on_device(problem, plan.rule, least_queries, cut)
                               : split_dense(problem, plan.rule, cut);
  sizes.queries = min_of(plan.rule.block_queries, problem.seqlen_q());
  plan.launch = plan_launch(problem, device, shape, cut, plan.workspace);
  plan.launch.schedule.takes_turns = should_take_turns(problem.band, shape);
  if (sizes.parts > 0) plan.merge = MergePlan::of(problem, device, sizes, on_device, plan.workspace);
}

BlockShape forward_shape(const Problem& problem, const KernelId& kernel) {
  if (kernel.family == Family::kSm90) return forward_tiles(kernel.dims, problem.tier);
  return mma::forward_tiles(kernel.family, kernel.dims, mma::tier_of(problem));
}

}  // namespace

ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, BlockShape shape) {
  ForwardPlan plan{};
  plan_tiles(plan, problem, device, shape, 1);
  return plan;
}

ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
  ForwardPlan plan{};
  if (suits_decoding(problem, kernel)) plan.decode = plan_decode(problem, device, kernel, plan.workspace);
  const DecodeList& list = plan.decode.list;
  if (plan.decode.ctas > 0 && !problem.packed) return plan;

  plan.launch.schedule.rows_are_queries = true;  // for the pass that fills the list
  if (!list.takes(problem.seqlen_q()))
    plan_tiles(plan, problem, device, forward_shape(problem, kernel), list.run_queries + 1);
  if (problem.source == KeySource::kCache) plan.verdicts = plan.workspace.reserve<bool>(problem.sequences);
  return plan;
}

}  // namespace flash_ext::attention
