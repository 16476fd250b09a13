#include "attention/plan/decode_plan.h"

namespace flash_ext::attention {
namespace {

// With no more keys than this, a merge takes as long as splitting saves.
constexpr int kMostUnsplitKeys = 256;

Range most_keys_seen(const Problem& problem) { return problem.band.seen_by_any({0, problem.seqlen_q()}); }

// As many as are resident at once, or 1 when the batch is better left to the GPU's own scheduler.
int workers_for_batch(const Problem& problem, int64_t resident) {
  const int cost = cost_of(most_keys_seen(problem));
  if (cost <= cost_of({0, kMostUnsplitKeys})) return 1;
  const int64_t useful = ceil_div<int64_t>(int64_t{problem.batch} * cost, kLeastShare);
  return static_cast<int>(clamped<int64_t>(resident, 1, useful));
}

// Where about a sequence falls to each SM, wide CTAs leave few parts to merge, or none.
bool suits_wide_ctas(const Problem& problem, const DeviceInfo& device, int ctas_per_worker) {
  const int workers = device.sm_count / ctas_per_worker;
  const bool fills_gpu = 10 * workers * ctas_per_worker >= 9 * device.sm_count;
  return fills_gpu && problem.batch <= workers && 2 * problem.batch > workers;
}

// A team reads four parts at a time. More teams help only while all rows' teams are resident.
int merge_teams_for(int most_parts, int64_t rows, const DeviceInfo& device) {
  constexpr int kMostTeams = 16, kTeamsPerSm = 8;
  const int64_t resident = kTeamsPerSm * device.sm_count / rows;
  return static_cast<int>(clamped<int64_t>(resident, 1, min_of(ceil_div(most_parts, 4), kMostTeams)));
}

}  // namespace

Splits DecodePlan::splits_in(char* memory) const {
  Splits result = splits;
  result.parts = parts.in<SequenceParts>(memory);
  result.stats = stats.in<PartStats>(memory);
  result.values = values.in<float>(memory);
  return result;
}

// Up to a tile's worth of queries, decoding reads the keys no more often than the dense kernel does.
bool suits_decoding(const Problem& problem, const KernelId& kernel) {
  const Range keys = most_keys_seen(problem);
  return !problem.packed &&
         problem.seqlen_q() <= decode_tiles(kernel.family, kernel.dims, false, true).queries &&
         keys.end - keys.begin > kMostUnsplitKeys &&
         1.0 * problem.batch * problem.heads_q * problem.seqlen_q() < kMaxLength;
}

DecodePlan plan_decode(const Problem& problem, const DeviceInfo& device, const KernelId& kernel,
                       bool all_int4, int num_splits) {
  DecodePlan plan{};
  const int group_rows = problem.seqlen_q() * problem.group_size();
  plan.tiles = decode_tiles(kernel.family, kernel.dims, all_int4, group_rows > 8);
  Splits& splits = plan.splits;
  splits.query_tiles = ceil_div(group_rows, plan.tiles.queries);
  const int ctas_per_worker = problem.heads_kv * splits.query_tiles;

  const bool wide = num_splits == 0 && suits_wide_ctas(problem, device, ctas_per_worker);
  plan.warps = wide ? plan.tiles.most_warps() : DecodeTiles::kWarps;
  const int resident_ctas = device.sm_count * plan.tiles.most_warps() / plan.warps;
  splits.workers = workers_for_batch(problem, resident_ctas / ctas_per_worker);
  int most_parts = splits.workers;
  if (num_splits > 0 || splits.workers == 1) {
    most_parts = splits.per_sequence = clamped(num_splits, 1, DecodePlan::kMostSplits);
    splits.workers = problem.batch * most_parts;
  }
  plan.ctas = splits.workers * ctas_per_worker;
  if (most_parts == 1) return plan;

  const int64_t rows = int64_t{problem.heads_q} * problem.seqlen_q();
  splits.by_worker = splits.workers < problem.batch;
  plan.records = min_of(splits.workers, problem.batch);
  plan.merge_teams = merge_teams_for(most_parts, plan.records * rows, device);
  plan.parts = plan.workspace.reserve<SequenceParts>(plan.records);
  plan.stats = plan.workspace.reserve<PartStats>(splits.slots() * rows);
  plan.values = plan.workspace.reserve<float>(splits.slots() * rows * problem.dims.v);
  return plan;
}

}  // namespace flash_ext::attention
