#include "attention/plan/bias_plan.h"

namespace flash_ext::attention {

// A table pays where it is read several times, or often if it can be read in pairs. Without the axis of
// queries or of keys, a bias is as quickly read where it lies.
BiasTablePlan BiasTablePlan::of(const Problem& problem, bool rows_are_queries, Workspace& workspace) {
  constexpr int kMostBytes = 128 << 20;
  const int least_readers = rows_are_queries && problem.bias.has_half_pairs ? 24 : 4;
  const auto [batch, head, query, key] = problem.bias.stored;
  const Band band = rows_are_queries ? problem.band : problem.band.transposed();
  const BiasTable table{nullptr, batch ? problem.batch : 1, head ? problem.heads_q : 1,
                        ceil_div(band.rows, 16), ceil_div(band.cols + BiasTable::kSpareColumns, 16)};
  const double matrices = 1.0 * table.batches * table.heads;
  const double entries = matrices * table.row_blocks * table.col_blocks * BiasTable::kBlockEntries;
  const bool is_reread = 1.0 * problem.batch * problem.heads_q >= least_readers * matrices;
  if (!query || !key || !is_reread || entries * sizeof(float) > kMostBytes) return {};
  return {table, workspace.reserve<float>(table.blocks() * BiasTable::kBlockEntries)};
}

BiasPlan BiasPlan::of(const Problem& problem, const DeviceInfo& device, bool is_short,
                      const BiasTable& by_key, Workspace& workspace) {
  if (!problem.bias.is_trained) return {};
  const auto [batch, head, query, key] = problem.bias.axes;
  const auto along = [](bool varies, int size) -> int64_t { return varies ? size : 1; };
  const int64_t matrices = along(batch, problem.batch) * along(head, problem.heads_q);
  BiasPlan plan{};
  plan.entries = matrices * along(query, problem.seqlen_q()) * along(key, problem.seqlen_k());

  // The tile kernels take the cap's derivative before they have dS, and their dS sums to zero only roughly.
  const bool needs_pass = problem.has_softcap || !key || (problem.deterministic && problem.bias.is_shared());
  if (needs_pass && !is_short) {
    plan.way = Way::kPass;
    const int64_t ctas = matrices * along(query, ceil_div(problem.seqlen_q(), kPassTile)) *
                         along(key, ceil_div(problem.seqlen_k(), kPassTile));
    const int64_t shares = batch ? 1 : min_of<int64_t>(4 * device.sm_count / ctas, problem.batch);
    plan.copies = shares > 1 ? static_cast<int>(shares) : 0;
  } else if (problem.bias.is_shared()) {
    const bool is_like_table = by_key.blocks() > 0 && query && matrices == by_key.batches * by_key.heads;
    if (is_like_table) plan.entries = by_key.blocks() * BiasTable::kBlockEntries;
    plan = {Way::kSummed, true, plan.entries, 1, {}, is_like_table};
  } else {
    plan.way = Way::kStored;
    plan.clears = !is_short && (!problem.band.is_full() || problem.has_mask || problem.has_key_range);
  }
  plan.sums = workspace.reserve<float>(plan.copies * plan.entries);
  return plan;
}

}  // namespace flash_ext::attention
