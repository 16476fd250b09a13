#include "attention/plan/decode_plan.h"

namespace flash_ext::attention {
namespace {

// With no more keys than this, a merge takes as long as splitting saves.
constexpr int kMostUnsplitKeys = 256;

Range most_keys_seen(const Problem& problem) { return problem.band.seen_by_any({0, problem.seqlen_q()}); }

// As many as are resident at once, or 1 when the batch is better left to the GPU's own scheduler.
int workers_for_batch(const Problem& problem, int entries, int64_t resident) {
  const int cost = cost_of(most_keys_seen(problem));
  if (cost <= cost_of(Range{0, kMostUnsplitKeys})) return 1;
  const int64_t useful = ceil_div<int64_t>(int64_t{entries} * cost, kLeastShare);
  return static_cast<int>(clamped<int64_t>(resident, 1, useful));
}

// Where about a sequence falls to each SM, wide CTAs leave few parts to merge, or none.
bool suits_wide_ctas(const Problem& problem, const DeviceInfo& device, int ctas_per_worker) {
  const int workers = device.sm_count / ctas_per_worker;
  const bool fills_gpu = 10 * workers * ctas_per_worker >= 9 * device.sm_count;
  return fills_gpu && problem.sequences <= workers && 2 * problem.sequences > workers;
}

// The queries that the tiles are chosen for. Of packed ones most come alone, unless long prompts have to be
// decoded too. With a fixed number of splits, the choice must not depend on the batch.
int64_t typical_queries(const Problem& problem) {
  if (!problem.packed) return problem.seqlen_q();
  if (!problem.int4_cache || problem.num_splits > 0) return 1;
  return max_of(problem.seqlen_q() / max_of(problem.sequences, 1), 1);
}

DecodeTiles tiles_for(const Problem& problem, const KernelId& kernel) {
  const bool many_rows = typical_queries(problem) * problem.group_size() > 8;
  return decode_tiles(kernel.family, kernel.dims, problem.int4_cache, many_rows);
}

// Only this kernel reads INT4. And a batch with no more tokens than sequences is a step of decoding: if some
// of its sequences do have several queries, it still costs no more than such a step does.
bool decodes_everything(const Problem& problem) {
  return problem.int4_cache || (problem.num_splits == 0 && problem.seqlen_q() <= problem.sequences);
}

DecodeList list_for(const Problem& problem, const DecodeTiles& tiles) {
  DecodeList list{nullptr, 0, max_of(tiles.queries / problem.group_size(), 1), decodes_everything(problem)};
  list.size = list.first_entry(problem.sequences + 1, problem.seqlen_q());
  return list;
}

}  // namespace

// But for INT4, the kernel must hold all of a sequence's rows at once, to read the keys once.
bool suits_decoding(const Problem& problem, const KernelId& kernel) {
  if (!kernel.has(Pass::kDecode)) return false;
  if (problem.int4_cache) return true;
  if (kernel.dims.is_wide()) return false;
  const bool fits = typical_queries(problem) * problem.group_size() <= tiles_for(problem, kernel).queries;
  if (!problem.may_decode || !fits) return false;
  if (problem.packed && !decodes_everything(problem) && traits_of(kernel.family).tiles_keep_up_with_memory)
    return false;
  if (problem.source == KeySource::kCache) return true;
  if (1.0 * problem.batch * problem.heads_q * problem.seqlen_q() >= kMaxLength) return false;
  const Range keys = most_keys_seen(problem);
  if (!problem.packed) return keys.end - keys.begin > kMostUnsplitKeys;
  // Where the keys are hardly more than the queries, the extra launches would mostly find nothing to do.
  return problem.seqlen_k() / 8 >= problem.seqlen_q() &&
         problem.seqlen_k() / kMostUnsplitKeys > problem.sequences;
}

DecodePlan plan_decode(const Problem& problem, const DeviceInfo& device, const KernelId& kernel,
                       Workspace& workspace) {
  DecodePlan plan{};
  plan.tiles = tiles_for(problem, kernel);
  if (problem.packed) plan.list = list_for(problem, plan.tiles);
  plan.entries = workspace.reserve<BlockPlace>(plan.list.size);
  const int queries = problem.packed ? plan.list.run_queries : problem.seqlen_q();

  Workers& workers = plan.workers;
  workers.entries = problem.packed ? plan.list.size : problem.batch;
  workers.query_tiles = ceil_div(queries * problem.group_size(), plan.tiles.queries);
  const int ctas_per_worker = problem.heads_kv * workers.query_tiles;
  const bool wide = problem.num_splits == 0 && suits_wide_ctas(problem, device, ctas_per_worker);
  plan.warps = wide ? plan.tiles.most_warps() : DecodeTiles::kWarps;
  const int resident_ctas = device.sm_count * plan.tiles.most_warps() / plan.warps;
  workers.count = workers_for_batch(problem, workers.entries, resident_ctas / ctas_per_worker);
  // Idle teams delay the merge, so it is sized for a long entry, and not for one that takes all workers.
  constexpr int kLongOverMean = 8;
  int likely_parts =
      min_of(workers.count, ceil_div(kLongOverMean * workers.count, max_of(workers.entries, 1)));
  if (problem.num_splits > 0 || workers.count == 1) {
    likely_parts = workers.per_entry = clamped(problem.num_splits, 1, kMostSplits);
    workers.count = workers.entries * workers.per_entry;
  }
  plan.ctas = workers.count * ctas_per_worker;
  if (workers.per_entry == 1) return plan;

  workers.records_by_worker = workers.count < workers.entries;
  const int records = workers.records_by_worker ? workers.count : workers.entries;
  plan.merge = MergePlan::of(problem, device, {records, workers.parts() * queries, likely_parts, queries},
                             false, workspace);
  return plan;
}

}  // namespace flash_ext::attention
