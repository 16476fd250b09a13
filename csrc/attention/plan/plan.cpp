#include "attention/plan/plan.h"

#include <algorithm>
#include <numeric>

namespace flash_ext::attention {
namespace {

// Blocks of the band's rows, longest first. The last section has at least `items_to_balance`.
void order_dense_blocks(const Problem& problem, const Chunk* chunk, Schedule& schedule, int sm_count,
                        int items_to_balance) {
  WorkOrder& order = schedule.order;
  const Band& band = schedule.band;
  const int block_rows = schedule.block_rows;
  const Range groups = chunk != nullptr ? chunk->groups : Range{0, problem.batch * problem.heads_kv};
  const Range rows = chunk != nullptr && schedule.rows_are_queries ? chunk->queries : Range{0, band.rows};
  order.first_group = groups.begin;
  order.groups = groups.end - groups.begin;
  order.blocks = ceil_div(rows.end - rows.begin, block_rows);

  // Blocks line up with the end where rows are longest, so that the partly empty block is the cheapest. The
  // tables of a key range or a mask need them to line up with the start, and so do chunks and forward's
  // parts.
  const bool has_tables = problem.has_key_range || problem.has_mask;
  const bool from_start = has_tables || chunk != nullptr || schedule.pair_shift > 0 ||
                          (schedule.rows_are_queries && order.splits > 1);
  const int padded_rows = round_up(rows.end, from_start ? block_rows : std::gcd(block_rows, 64));
  const bool last_is_longest = band.last_row_is_longest();
  order.longest_block_row = last_is_longest ? padded_rows - block_rows : rows.begin;
  order.row_step = last_is_longest ? -block_rows : block_rows;

  const bool uneven = !band.is_full() || has_tables;
  // A ticket costs more than a partly empty block saves, when blocks are very short.
  const bool ragged = order.blocks > 1 && padded_rows % block_rows != 0 && band.cols > 256;
  // Over many waves CTAs would drift apart. Tickets keep neighbouring heads together, whose rows lie side by
  // side in memory. That counts where memory bounds short blocks, or where heads share sectors.
  constexpr int kManyWaves = 12;
  const bool is_long = 1.0 * order.groups * order.members * order.blocks > kManyWaves * sm_count;
  const bool wants_neighbours = is_long && (band.cols <= 256 || problem.dims.qk % 16 != 0);
  // Where rows are keys the counters are cleared in any case, which is most of what tickets cost.
  order.draws_tickets = uneven || ragged || wants_neighbours || !schedule.rows_are_queries;
  const int to_balance = ceil_div(items_to_balance, std::max(order.members * order.splits * order.blocks, 1));
  order.groups_per_section = uneven ? std::min(order.groups, to_balance) : 1;
  order.lone_groups = order.groups - order.groups_per_section;
}

// The device sorts the blocks into slots, longest first. Runs of slots stand in for batch entries:
// neighbouring slots mostly share a sequence, so a run's blocks of one head read the same data.
void order_slots(const Problem& problem, WorkOrder& order, int slots, int run, int query_heads_per_section) {
  // Sections must not span two runs, so that an unused run ends the work.
  int heads = std::clamp(query_heads_per_section / problem.group_size(), 1, problem.heads_kv);
  while (problem.heads_kv % heads != 0) --heads;
  order.groups = ceil_div(slots, run) * problem.heads_kv;
  order.groups_per_section = heads;
  order.blocks = run;
  order.row_step = 1;
  order.draws_tickets = true;
}

// CTAs step over the unused end of a run one ticket at a time, which a launch of few blocks would feel.
int run_of_slots(const Problem& problem, const Schedule& schedule) {
  constexpr int kRun = 16;
  const int64_t least_slots = int64_t{problem.batch} * schedule.band.rows / schedule.block_rows;
  return least_slots >= 2 * kRun ? kRun : 1;
}

MaskBits mask_bits(const Problem& problem, const Schedule& schedule) {
  const auto [batch, head, query, key] = problem.mask_axes;
  const bool along_rows = schedule.rows_are_queries ? query : key,
             along_cols = schedule.rows_are_queries ? key : query;
  return {nullptr, batch ? problem.batch : 1, head ? problem.heads_q : 1,
          along_cols ? ceil_div(schedule.band.cols, schedule.tile_cols) : 0,
          along_rows ? schedule.band.rows : 1};
}

MaskTable mask_table(const Problem& problem, const Schedule& schedule) {
  MaskTable table{};
  table.bits = mask_bits(problem, schedule);
  const bool has_blocks = problem.block_size != 0;
  const bool along_heads = problem.mask_axes.head || problem.block_axes.head;
  table.varies_along_cols = has_blocks || table.bits.tiles > 0;
  table.batches = problem.mask_axes.batch || problem.block_axes.batch ? problem.batch : 1;
  table.heads = !along_heads ? 1 : schedule.holds_one_query_head() ? problem.heads_q : problem.heads_kv;
  table.blocks = has_blocks || table.bits.rows > 1 ? schedule.order.blocks : 1;
  table.tiles = table.varies_along_cols ? ceil_div(schedule.band.cols, schedule.tile_cols) : 1;
  return table;
}

// Wide sections balance better, and share less in L2. In a persistent launch, blocks of keys that meet
// several heads take so long over each tile that they drift far apart, so their sections are half as wide.
bool drifts(const Problem& problem, BlockShape shape, bool rows_are_queries) {
  return shape.traits.persistent && !rows_are_queries && problem.group_size() > 1;
}

// A small one stays in L2 in any order, and its gradient is better not added to by all SMs at once.
bool shares_large_bias(const Problem& problem, const DeviceInfo& device) {
  const auto [batch, head, query, key] = problem.bias.stored;
  const double bytes = sizeof(float) * 1.0 * problem.heads_q * problem.seqlen_q() * problem.seqlen_k();
  return !batch && head && query && key && bytes > device.l2_bytes / 6;
}

}  // namespace

int items_to_balance(const Problem& problem, const DeviceInfo& device, BlockShape shape,
                     bool rows_are_queries) {
  return device.sm_count * (drifts(problem, shape, rows_are_queries) ? 1 : 2);
}

Schedule LaunchPlan::schedule_in(char* workspace) const {
  Schedule placed = schedule;
  placed.has_work = has_work.in<int>(workspace);
  placed.ticket_counter = ticket_counter.in<int>(workspace);
  placed.places = places.in<BlockPlace>(workspace);
  placed.ranges = ranges.in<BlockRanges>(workspace);
  placed.hulls = hulls.in<Range>(workspace);
  placed.mask.data = mask.in<int>(workspace);
  placed.mask.bits.data = mask_bits.in<char>(workspace);
  return placed;
}

DeviceInfo as_seen_by(const KernelId& kernel, DeviceInfo device) {
  if (kernel.family == Family::kSm90 && kernel.dims.is_wide())
    device.sm_count = max_of(device.sm_count / 2, 1);
  return device;
}

bool takes_thin_blocks(const Problem& problem, const KernelId& kernel) {
  return problem.block_size == kThinRows && kernel.family == Family::kSm90 &&
         has_thin_blocks(kernel.dims, problem.tier);
}

int most_packed_blocks(const Problem& problem, int rows, int block_rows, int least_rows) {
  // The rows before the first sequence and after the last count as two more.
  return rows / block_rows + std::min(problem.sequences + 2, rows / least_rows);
}

LaunchPlan plan_launch(const Problem& problem, const DeviceInfo& device, BlockShape shape, Cut cut,
                       Workspace& workspace) {
  LaunchPlan plan{};
  Schedule& schedule = plan.schedule;
  schedule.overlaps_previous = cut.overlaps_previous;
  schedule.rows_are_queries = cut.rows_are_queries;
  schedule.band = cut.rows_are_queries ? problem.band : problem.band.transposed();
  schedule.block_rows = shape.rows >> cut.pair_shift;
  schedule.tile_cols = shape.cols;
  schedule.group_size = problem.group_size();
  schedule.pair_shift = cut.pair_shift;
  schedule.sequences = problem.sequences;
  schedule.stride = {cut.splits / schedule.group_size * shape.cols, cut.splits % schedule.group_size};

  WorkOrder& order = schedule.order;
  order.heads_kv = problem.heads_kv;
  order.members = cut.rows_are_queries ? ceil_div(problem.group_size(), 1 << cut.pair_shift) : 1;
  order.splits = cut.splits;
  if (problem.has_lengths_on_device()) {
    order_slots(problem, order, cut.slots, run_of_slots(problem, schedule),
                drifts(problem, shape, cut.rows_are_queries) ? 8 : 16);
  } else {
    order_dense_blocks(problem, cut.chunk, schedule, device.sm_count,
                       items_to_balance(problem, device, shape, cut.rows_are_queries));
  }
  order.batch_first = cut.chunk == nullptr && shares_large_bias(problem, device);
  order.make_divisors();
  schedule.slots = order.groups / order.heads_kv * order.blocks;
  plan.ctas =
      shape.traits.persistent ? std::min(order.size(), device.sm_count * shape.ctas_per_sm) : order.size();
  // Two waves in a known order pair up by themselves, and spare the call the launch that clears a counter.
  const bool pairs_up = order.size() <= 2 * plan.ctas && order.lone_groups == 0 &&
                        !problem.has_lengths_on_device() && !problem.has_key_range && !problem.has_mask;
  order.draws_tickets =
      ((order.draws_tickets && !pairs_up) || cut.overlaps_previous) && order.size() > plan.ctas;

  if (order.draws_tickets) plan.ticket_counter = workspace.reserve<int>(1);
  if (problem.has_lengths_on_device()) plan.places = workspace.reserve<BlockPlace>(schedule.slots);
  if (problem.has_key_range) plan.ranges = workspace.reserve<BlockRanges>(schedule.slots);
  if (problem.has_key_range && !cut.rows_are_queries) {
    const int64_t queries = int64_t{problem.batch} * problem.seqlen_q();
    plan.hulls = workspace.reserve<Range>(ceil_div<int64_t>(queries, kQueriesPerHull));
  }
  if (problem.has_mask) {
    schedule.mask = mask_table(problem, schedule);
    plan.mask = workspace.reserve<int>(schedule.mask.records() * schedule.mask.record_size());
    plan.mask_bits = workspace.reserve<char>(schedule.mask.bits.words() * mask_word_bytes(shape.cols));
  }
  return plan;
}

}  // namespace flash_ext::attention
