#include "attention/plan/forward_plan.h"

#include "attention/plan/cost_model.h"

namespace flash_ext::attention {
namespace {

// For one KV head. Many packed sequences are short, so their last blocks count as three quarters empty.
double blocks_with(const Problem& problem, int block_rows, int pair_shift) {
  const int queries = block_rows >> pair_shift;
  const double blocks = problem.packed ? 1.0 * problem.seqlen_q() / queries + 0.75 * problem.sequences
                                       : ceil_div(problem.seqlen_q(), queries);
  return blocks * ceil_div(problem.group_size(), 1 << pair_shift);
}

// Heads share a block where that saves enough blocks. Dropout draws for adjacent queries together.
int choose_pair_shift(const Problem& problem, int block_rows, float worth) {
  if (problem.has_dropout) return 0;
  // With a fixed number of splits, the choice must not depend on the batch.
  const bool by_group_alone = problem.packed && problem.num_splits > 0;
  int best = 0;
  for (int shift = 1; shift <= Pairing::kMostShift && 1 << (shift - 1) < problem.group_size(); ++shift) {
    if (block_rows % (1 << shift) != 0 || problem.seqlen_q() > kMaxLength >> (shift + 1)) break;
    const double to_beat = blocks_with(problem, block_rows, best) * (best == 0 ? 0.95 * worth : 1);
    if (by_group_alone ? problem.group_size() % (1 << shift) == 0
                       : blocks_with(problem, block_rows, shift) < to_beat)
      best = shift;
  }
  return best;
}

// Under a narrow window three consumers skip different tiles, and with turns each would wait through its own.
// Nor do turns pay where a softcap makes the softmax outlast them, or where slices wait for each other.
bool should_take_turns(const Problem& problem, BlockShape shape) {
  const Band& band = problem.band;
  const bool narrow_window = band.lo > 1 - band.rows && int64_t{band.hi} - band.lo <= 512;
  const bool long_softmax = problem.only_softcap && problem.dims.qk == 128;
  const bool is_sliced = problem.dims.is_wide() && !problem.dims.is_latent();
  return (!narrow_window || shape.rows <= 128) && !long_softmax && !is_sliced;
}

// With the lengths on the host, every block is split alike.
SplitSizes split_dense(const Problem& problem, const SplitRule& rule, Cut& cut) {
  BlockWork work{};
  work.add(rule.work_of(problem.band), problem.batch);
  cut.splits = rule.splits_of(problem.band, rule.best_share(work));
  const int blocks = problem.batch * ceil_div(problem.seqlen_q(), rule.block_queries);
  const int queries = min_of(rule.block_queries, problem.seqlen_q());
  return {blocks, cut.splits > 1 ? int64_t{blocks} * cut.splits * queries : 0, cut.splits, queries};
}

// Splitting costs a launch and a workspace even where the device then decides against it. So it is not
// offered for short keys, nor for a full GPU unless one sequence could outlast the others by much.
bool may_split(const Problem& problem, const SplitRule& rule) {
  constexpr int kLeastTiles = 8, kTilesThatCouldOutlast = 32;
  const Range keys = problem.band.seen_by_any({0, problem.seqlen_q()});
  const int tiles = ceil_div(max_of(keys.end - keys.begin, 0), rule.tile_cols);
  const float least_waves =
      problem.batch * ceil_div(problem.seqlen_q(), rule.block_queries) / rule.blocks_per_wave;
  if (tiles < kLeastTiles) return false;
  if (tiles <= kTilesThatCouldOutlast && least_waves > 0.9f) return false;
  // With about as many queries as keys, a long sequence has many blocks.
  const bool keys_like_queries =
      problem.source == KeySource::kTensors && problem.seqlen_k() / 2 <= problem.seqlen_q();
  return !keys_like_queries || least_waves < 2 * rule.worth;
}

// Otherwise the device splits each sequence as it sees fit, within these bounds.
SplitSizes split_on_device(const Problem& problem, const SplitRule& rule, int least_queries, Cut& cut) {
  const int blocks = problem.packed
                         ? most_packed_blocks(problem, problem.seqlen_q(), rule.block_queries, least_queries)
                         : problem.batch * ceil_div(problem.seqlen_q(), rule.block_queries);
  const int queries = min_of(rule.block_queries, problem.seqlen_q());
  if (rule.fixed > 0) {
    cut.slots = blocks * rule.fixed;
    return {blocks, rule.fixed > 1 ? int64_t{problem.batch} * problem.seqlen_q() * rule.fixed : 0, rule.fixed,
            queries};
  }
  const int parts = may_split(problem, rule) && rule.most_parts() > 1 ? rule.most_parts() : 0;
  cut.slots = blocks + parts;
  // A record has at least two parts.
  return {min_of(blocks, parts / 2), parts * queries, parts, queries};
}

struct TileCut {
  Cut cut;
  SplitRule rule;
  SplitSizes sizes;

  bool is_flexible(const Problem& problem) const {
    return problem.source == KeySource::kCache || cut.pair_shift > 0 || sizes.lines > 0;
  }
};

// For the sequences that have at least `least_queries`. Pairs and splits must cut the time to `worth` of it.
TileCut cut_tiles(const Problem& problem, const DeviceInfo& device, BlockShape shape, int least_queries,
                  float worth) {
  Cut cut{true, choose_pair_shift(problem, shape.rows, worth)};
  const int members = ceil_div(problem.group_size(), 1 << cut.pair_shift);
  const SplitRule rule{1.f * device.sm_count * shape.ctas_per_sm / (problem.heads_kv * members),
                       members,
                       shape.rows >> cut.pair_shift,
                       shape.cols,
                       worth,
                       min_of(problem.num_splits, kMostSplits)};
  const SplitSizes sizes = problem.has_lengths_on_device()
                               ? split_on_device(problem, rule, least_queries, cut)
                               : split_dense(problem, rule, cut);
  return {cut, rule, sizes};
}

void plan_tiles(ForwardPlan& plan, const Problem& problem, const DeviceInfo& device, BlockShape shape,
                const TileCut& tiles) {
  plan.rule = tiles.rule;
  plan.launch = plan_launch(problem, device, shape, tiles.cut, plan.workspace);
  Schedule& schedule = plan.launch.schedule;
  schedule.takes_turns = should_take_turns(problem, shape);
  schedule.reads_keys_once = tiles.rule.members == 1 && problem.seqlen_q() <= tiles.rule.block_queries;
  if (tiles.sizes.lines > 0)
    plan.merge = MergePlan::of(problem, device, tiles.sizes, problem.has_lengths_on_device(), plan.workspace);
}

// With a fixed number of splits, the choice must not depend on the batch.
bool has_few_latent_rows(const Problem& problem, const KernelId& kernel) {
  if (!kernel.dims.is_latent() || problem.tier != Tier::kPlain || (problem.packed && problem.num_splits > 0))
    return false;
  const int64_t queries =
      problem.packed ? ceil_div(problem.seqlen_q(), max_of(problem.sequences, 1)) : problem.seqlen_q();
  return queries * problem.group_size() <= kThinLatentTiles.rows();
}

BlockShape forward_shape(const Problem& problem, const KernelId& kernel, bool flexible) {
  if (kernel.family == Family::kSm90 && has_few_latent_rows(problem, kernel)) return kThinLatentTiles;
  if (kernel.family == Family::kSm90 && problem.block_size != 0 && has_low_blocks(kernel.dims))
    return low_forward_tiles(kernel.dims);
  const bool plain = problem.only_softcap && !flexible && can_cap_in_plain_tier(kernel.dims);
  if (kernel.family == Family::kSm90) return forward_tiles(kernel.dims, plain ? Tier::kPlain : problem.tier);
  return mma::forward_tiles(kernel.family, kernel.dims,
                            flexible ? mma::kFlexibleTier : mma::tier_of(problem));
}

bool prefers_low_blocks(const Problem& problem, const DeviceInfo& device, const KernelId& kernel,
                        BlockShape usual) {
  const bool may = kernel.family == Family::kSm90 && has_low_blocks(kernel.dims) &&
                   problem.tier == Tier::kPlain && !problem.dims.fits_in(kNarrowDims);
  return may && forward_time(problem, device, kernel.dims, low_forward_tiles(kernel.dims)) <
                    forward_time(problem, device, kernel.dims, usual);
}

// The flexible kernel has to earn its slower steps. Once it is taken, smaller gains count too.
void plan_tiles(ForwardPlan& plan, const Problem& problem, const DeviceInfo& device, const KernelId& kernel,
                int least_queries) {
  constexpr float kNoticeable = 0.95f;
  BlockShape shape = forward_shape(problem, kernel, false);
  TileCut tiles = cut_tiles(problem, device, shape, least_queries, shape.traits.flexible_speed);
  const bool flexible =
      tiles.is_flexible(problem) || kernel.dims.is_wide();  // Wide heads have no other form.
  if (flexible) {
    shape = forward_shape(problem, kernel, true);
    tiles = cut_tiles(problem, device, shape, least_queries, kNoticeable);
  } else if (takes_thin_blocks(problem, kernel)) {
    shape = thin_forward_tiles(kernel.dims);
    tiles = cut_tiles(problem, device, shape, least_queries, 0);
  } else if (prefers_low_blocks(problem, device, kernel, shape)) {
    shape = low_forward_tiles(kernel.dims);
    tiles = cut_tiles(problem, device, shape, least_queries, 0);
  }
  plan_tiles(plan, problem, device, shape, tiles);
  plan.launch.schedule.flexible = flexible;
  if (tiles.cut.pair_shift == 0) plan.bias_table = BiasTablePlan::of(problem, true, plan.workspace);
}

// For a call that the tile kernel takes in its ordinary form.
bool prefers_eight_bits(const Problem& problem, const DeviceInfo& device, const KernelId& kernel,
                        const ForwardPlan& usual) {
  if (problem.eight_bits == EightBits::kWherePossible) return true;
  return usual.launch.ctas > 0 && usual.short_launch.ctas == 0 && usual.decode.ctas == 0 &&
         !usual.launch.schedule.flexible &&
         do_eight_bits_pay(problem, device, kernel, forward_shape(problem, kernel, false));
}

ForwardPlan plan_in_16_bits(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
  ForwardPlan plan{};
  plan.short_launch = plan_short(problem, device, kernel, false, plan.workspace);
  if (plan.short_launch.takes_all()) {
    plan.bias_table = BiasTablePlan::of(problem, true, plan.workspace);
    return plan;
  }
  if (plan.short_launch.ctas == 0 && suits_decoding(problem, kernel))
    plan.decode = plan_decode(problem, device, kernel, plan.workspace);
  const DecodeList& list = plan.decode.list;
  if (plan.decode.ctas > 0 && !problem.packed) return plan;

  // The pass that fills the list needs these even where there is no tile.
  plan.launch.schedule.rows_are_queries = true;
  plan.launch.schedule.sequences = problem.sequences;
  const bool decodes_any_sequence = list.takes(problem.seqlen_q());
  if (!decodes_any_sequence) plan_tiles(plan, problem, device, kernel, list.run_queries + 1);
  plan.short_launch.leave_rest_to(plan.launch);
  if (problem.source == KeySource::kCache) plan.verdicts = plan.workspace.reserve<bool>(problem.sequences);
  return plan;
}

}  // namespace

ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, BlockShape shape) {
  ForwardPlan plan{};
  plan_tiles(plan, problem, device, shape, cut_tiles(problem, device, shape, 1, 0));
  return plan;
}

ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& gpu, const KernelId& kernel) {
  const DeviceInfo device = as_seen_by(kernel, gpu);
  ForwardPlan plan = plan_in_16_bits(problem, device, kernel);
  if (can_take_eight_bits(problem, kernel) && prefers_eight_bits(problem, device, kernel, plan)) {
    plan = plan_forward(problem, device, kEightBitTiles);
    plan.eight_bits = EightBitPlan::of(problem, device, plan.workspace);
  }
  return plan;
}

}  // namespace flash_ext::attention
