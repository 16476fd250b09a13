#include "attention/plan/plan.h"

#include <algorithm>
#include <numeric>

namespace flash_ext::attention {
namespace {

// Blocks of the band's rows, longest first. The last section has at least `items_to_balance`.
WorkOrder dense_order(const Problem& problem, const Band& band, int block_rows, int members,
                      int items_to_balance) {
  WorkOrder order{};
  order.groups = problem.batch * problem.heads_kv;
  order.heads_kv = problem.heads_kv;
  order.members = members;
  order.blocks = ceil_div(band.rows, block_rows);

  // Blocks line up with the end where rows are longest, so that the partly empty block is the cheapest. The
  // tables of a key range or a mask need them to line up with the start.
  const bool has_tables = problem.has_key_range || problem.has_mask;
  const int padded_rows = round_up(band.rows, has_tables ? block_rows : std::gcd(block_rows, 64));
  const bool last_is_longest = band.last_row_is_longest();
  order.longest_block_row = last_is_longest ? padded_rows - block_rows : 0;
  order.row_step = last_is_longest ? -block_rows : block_rows;

  const bool uneven = !band.is_full() || has_tables;
  // A ticket costs more than a partly empty block saves, when blocks are very short.
  const bool ragged = order.blocks > 1 && padded_rows % block_rows != 0 && band.cols > 256;
  order.draws_tickets = uneven || ragged;
  const int to_balance = ceil_div(items_to_balance, std::max(members * order.blocks, 1));
  order.groups_per_section = uneven ? std::min(order.groups, to_balance) : 1;
  order.lone_groups = order.groups - order.groups_per_section;
  return order;
}

// The device sorts the blocks of packed sequences into slots, longest first. Runs of slots stand in for batch
// entries: neighbouring slots mostly share a sequence, so a run's blocks of one head read the same data.
WorkOrder packed_order(const Problem& problem, int rows, int block_rows, int members,
                       int query_heads_per_section) {
  constexpr int kRun = 16;
  const int sequences = problem.sequences + 2;
  const int runs = ceil_div(rows / block_rows + std::min(sequences, rows), kRun);
  // Sections must not span two runs, so that an unused run ends the work.
  int heads = std::clamp(query_heads_per_section / problem.group_size(), 1, problem.heads_kv);
  while (problem.heads_kv % heads != 0) --heads;
  return {runs * problem.heads_kv, problem.heads_kv, 0, heads, members, kRun, 0, 1, true};
}

MaskTable mask_table(const Problem& problem, const Schedule& schedule) {
  const auto [batch, head, query, key] = problem.mask_axes;
  const bool queries = schedule.rows_are_queries;
  const bool along_rows = queries ? query : key, along_cols = queries ? key : query;
  MaskTable table{};
  table.batches = batch ? problem.batch : 1;
  table.query_heads = head ? problem.heads_q : 1;
  table.heads = head && !queries ? problem.heads_kv : table.query_heads;
  table.blocks = along_rows ? schedule.order.blocks : 1;
  table.rows = along_rows ? schedule.band.rows : 1;
  table.tiles = along_cols ? ceil_div(schedule.band.cols, schedule.tile_cols) : 1;
  table.varies_along_cols = along_cols;
  return table;
}

// An item is a block of queries of one head, or one of the splits of a block of keys.
LaunchPlan plan_launch(const Problem& problem, const DeviceInfo& device, BlockShape shape,
                       bool rows_are_queries, Workspace& workspace, int splits = 1,
                       bool overlaps_previous = false) {
  LaunchPlan plan{};
  Schedule& schedule = plan.schedule;
  schedule.overlaps_previous = overlaps_previous;
  schedule.rows_are_queries = rows_are_queries;
  schedule.band = rows_are_queries ? problem.band : problem.band.transposed();
  schedule.block_rows = shape.rows;
  schedule.tile_cols = shape.cols;

  const int members = rows_are_queries ? problem.group_size() : splits;
  // Wide sections balance better, and share less in L2. Hopper's blocks of keys that meet several heads take
  // so long over each tile that they drift far apart, so their sections are half as wide.
  const bool drifts = shape.persistent && !rows_are_queries && problem.group_size() > 1;
  WorkOrder& order = schedule.order;
  order = problem.packed
              ? packed_order(problem, schedule.band.rows, shape.rows, members, drifts ? 8 : 16)
              : dense_order(problem, schedule.band, shape.rows, members, device.sm_count * (drifts ? 1 : 2));
  schedule.slots = order.groups / order.heads_kv * order.blocks;
  plan.ctas = shape.persistent ? std::min(order.size(), device.sm_count) : order.size();
  order.draws_tickets = (order.draws_tickets || overlaps_previous) && order.size() > plan.ctas;

  if (order.draws_tickets) plan.ticket_counter = workspace.reserve<int>(1);
  if (problem.packed) plan.places = workspace.reserve<BlockPlace>(schedule.slots);
  if (problem.has_key_range) plan.ranges = workspace.reserve<BlockRanges>(schedule.slots);
  if (problem.has_key_range && !rows_are_queries) {
    const int64_t queries = int64_t{problem.batch} * problem.seqlen_q();
    plan.hulls = workspace.reserve<Range>(ceil_div<int64_t>(queries, kQueriesPerHull));
  }
  if (problem.has_mask) {
    schedule.mask = mask_table(problem, schedule);
    plan.mask = workspace.reserve<int>(schedule.mask.records() * schedule.mask.record_size());
    plan.mask_bits = workspace.reserve<char>(schedule.mask.words() * mask_word_bytes(shape.cols));
  }
  return plan;
}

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

// Under a narrow window three consumers skip different tiles, and with turns each would wait through its own.
bool should_take_turns(const Band& band, BlockShape shape) {
  const bool narrow_window = band.lo > 1 - band.rows && int64_t{band.hi} - band.lo <= 512;
  return !narrow_window || shape.rows <= 128;
}

void add_launch_for_deltas(BackwardPlan& plan, const Problem& problem, const DeviceInfo& device,
                           BlockShape shape) {
  if (problem.summed_deltas == SummedDeltas::kNever || problem.seqlen_k() == 0) return;
  Workspace& workspace = plan.workspace;
  plan.deltas = {plan_launch(problem, device, shape, true, workspace), Gradients::kDeltas};
  plan.deltas.has_work = plan.parts.any_sensitive = workspace.reserve<int>(1);
  plan.parts.sensitive =
      workspace.reserve<bool>(int64_t{problem.batch} * problem.heads_q * problem.seqlen_q());
}

}  // namespace

Schedule LaunchPlan::schedule_in(char* workspace) const {
  Schedule placed = schedule;
  placed.has_work = has_work.in<int>(workspace);
  placed.ticket_counter = ticket_counter.in<int>(workspace);
  placed.places = places.in<BlockPlace>(workspace);
  placed.ranges = ranges.in<BlockRanges>(workspace);
  placed.hulls = hulls.in<Range>(workspace);
  placed.mask.data = mask.in<int>(workspace);
  placed.mask.bits = mask_bits.in<char>(workspace);
  return placed;
}

ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, BlockShape shape) {
  ForwardPlan plan{};
  plan.launch = plan_launch(problem, device, shape, true, plan.workspace);
  plan.launch.schedule.takes_turns = should_take_turns(problem.band, shape);
  return plan;
}

BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device,
                           std::initializer_list<BackwardLaunch> launches) {
  const BackwardLaunch& last = *(launches.end() - 1);
  BackwardPlan plan{};
  plan.sums_in_fours = last.shape.persistent;
  plan.splits = last.gradients == Gradients::kQuery ? 1 : choose_splits(problem, device, last.shape);
  plan.parts = BackwardParts::of(problem, plan.splits, sums_dq(last.gradients), plan.workspace);
  for (const auto& [gradients, shape] : launches) {
    const bool overlaps = shape.persistent && plan.launch_count > 0;
    plan.launches[plan.launch_count++] = {
        plan_launch(problem, device, shape, holds_queries(gradients), plan.workspace, plan.splits, overlaps),
        gradients};
  }
  Problem every_query = problem;
  every_query.has_key_range = every_query.has_mask = false;
  plan.passes = plan_launch(every_query, device, BlockShape(kPassRows), true, plan.workspace);
  return plan;
}

ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
  if (kernel.family == Family::kSm90)
    return plan_forward(problem, device, forward_tiles(kernel.dims, problem.tier));
  return plan_forward(problem, device, mma::forward_tiles(kernel.family, kernel.dims, mma::tier_of(problem)));
}

BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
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

}  // namespace flash_ext::attention
