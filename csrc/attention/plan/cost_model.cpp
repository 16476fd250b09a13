#include "attention/plan/cost_model.h"

#include <cmath>

namespace flash_ext::attention {
namespace {

// What the parts of a launch take.
struct Rates {
  double product;        // for a score and a channel
  double plain_score;    // for the work on a score besides its products
  double general_score;  // the same, in the general tier
  double column;         // of a tile
  double block;          // to start and end one
  double held_entry;     // of a block's rows
  double tail;           // of uneven blocks: how long the last SM works alone, in blocks
};

constexpr Rates kForward{0.185e-6, 5.1e-6, 46e-6, 9.1e-3, 0.62, 4.3e-5, 0.34};
constexpr Rates kBackward{0.258e-6, 6.4e-6, 43e-6, 2.7e-3, 0.88, 3.0e-5, 0.24};
// For each entry of a row that is no multiple of 32 bytes, which TMA fetches 16 bytes at a time.
constexpr double kOddWidthEntry = 2e-5;
// A consumer that skips tiles ends its chain of blocks, and the more there are the more do.
constexpr double kBrokenChain = 0.7;
constexpr double kSmallLaunch = 1.4;

// For a byte, on one SM.
constexpr double kForwardByte = 44e-6, kBackwardByte = 24e-6, kPassByte = 83e-6, kMissedByte = 81e-6;

// Packed lengths are unknown. A third of the sequences each stand for them, with these shares of the mean.
constexpr double kPackedLengths[] = {0.3, 0.8, 1.9};

// Compute and memory overlap, but not fully where they take about as long.
double overlapped(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

// The band of a packed sequence, with the window of the whole.
Band band_of_share(const Band& whole, double share) {
  const int shift = whole.cols - whole.rows;
  return Band::of_window(
      max_of(static_cast<int>(whole.rows * share), 1), max_of(static_cast<int>(whole.cols * share), 1),
      whole.lo <= 1 - whole.rows ? -1 : shift - whole.lo, whole.hi >= whole.cols ? -1 : whole.hi - shift - 1);
}

// A few blocks stand for all.
void add_blocks(BlockCensus& census, const Band& band, double sequences, BlockShape shape, bool from_end) {
  const int blocks = ceil_div(band.rows, shape.rows), samples = min_of(blocks, 8);
  const int first_row = from_end ? round_up(band.rows, 64) - blocks * shape.rows : 0;
  const auto steps_from = [&](int row) { return band.tiles_for({row, row + shape.rows}, shape.cols).count; };
  for (int sample = 0; sample < samples; ++sample) {
    const int row = first_row + (2 * sample + 1) * blocks / (2 * samples) * shape.rows;
    const double steps = sequences * blocks / samples * steps_from(row);
    const int real_rows = min_of(row + shape.rows, band.rows) - max_of(row, 0);
    census.steps += steps;
    census.filled_steps += steps * min_of(round_up(real_rows, 64), shape.rows) / shape.rows;
  }
  census.blocks += sequences * blocks;
  for (const int row : {0, band.rows / 2, max_of(band.rows - shape.rows, 0)})
    census.longest = max_of(census.longest, steps_from(row));
}

// A launch, with its times for one CTA that has an SM to itself.
struct Launch {
  const Problem& problem;
  const DeviceInfo& device;
  const Rates& rates;
  const BlockCensus& census;
  BlockShape shape;
  bool rows_are_queries;
  int splits = 1;

  double odd_width_entries() const {
    return shape.traits.persistent && problem.dims.qk % 16 != 0
               ? kOddWidthEntry * (problem.dims.qk + problem.dims.v)
               : 0;
  }
  double steps_for_a_tile() const { return rows_are_queries ? 1 : 1.0 * problem.group_size() / splits; }

  // `channels` are those of all its products. `gain` is the share of its time that empty rows save.
  double step(int channels, double gain) const {
    const double score = rates.product * channels * shape.traits.product_time +
                         (problem.tier == Tier::kPlain ? rates.plain_score : rates.general_score);
    const double rows = shape.rows * (1 - gain + gain * census.filled_steps / max_of(census.steps, 1e-9));
    return shape.cols * (rows * score + rates.column + odd_width_entries());
  }

  double block(HeadDims dims) const {
    const double entries = (dims.qk + dims.v) * (splits > 1 ? 2 : 1);
    return rates.block + shape.rows * (rates.held_entry * entries + odd_width_entries());
  }

  struct Time {
    double busy;  // of the mean SM
    double end;   // of the last
  };

  Time time(double step_time, double block_time) const {
    const double items = census.blocks * (rows_are_queries ? problem.heads_q : problem.heads_kv * splits);
    const double mean = census.steps / census.blocks * steps_for_a_tile() * step_time + block_time;
    const double busy = items * mean / device.sm_count;
    if (!census.is_uneven()) return {busy, std::ceil(items / device.sm_count) * mean};

    // The longest block of the last section starts when the sections before it end.
    const double longest = std::ceil(census.longest * steps_for_a_tile()) * step_time + block_time;
    const double groups = 1.0 * problem.batch * problem.heads_kv;
    const double section =
        std::ceil(items_to_balance(problem, device, shape, rows_are_queries) / (items / groups));
    const double before = problem.packed ? 0 : busy * max_of(1 - section / groups, 0.0);
    return {busy, max_of(busy + rates.tail * mean, before + longest)};
  }
};

int channels_of(Gradients gradients, HeadDims dims) {
  const int scores = dims.qk + (gradients == Gradients::kValue ? 0 : dims.v + dims.qk);
  return scores + (makes_dv(gradients) ? dims.v : 0) + (sums_dq(gradients) ? dims.qk : 0);
}

// Under a band, neighbouring blocks of keys reach the same queries some steps apart. What all SMs stream in
// between may push those out of L2, and then memory bounds a step.
double step_from_memory(const Launch& launch, HeadDims dims, bool sums) {
  constexpr double kUsableL2 = 0.63, kMissesWithoutWindow = 0.43;
  const Problem& problem = launch.problem;
  if (launch.rows_are_queries || problem.packed || problem.band.is_full()) return 0;
  const double sum_bytes = sums ? 4 * dims.qk : 0, query_bytes = 2 * (dims.qk + dims.v) + sum_bytes;
  const double between = launch.steps_for_a_tile() * launch.shape.rows * query_bytes * launch.device.sm_count;
  // Without a window, the blocks that start together stay together. In a launch of few waves, most do.
  const double waves = launch.census.blocks * problem.heads_kv * launch.splits / launch.device.sm_count;
  const bool has_window = problem.band.lo > 1 - problem.band.rows;
  const double misses = max_of(1 - kUsableL2 * launch.device.l2_bytes / between, 0.0) *
                        (has_window ? 1 : kMissesWithoutWindow * min_of(waves / 3, 1.0));
  return misses * launch.shape.cols * (query_bytes + sum_bytes) * kMissedByte;
}

// Of the queries, those whose dQ goes through fp32 sums.
double summed_share(const Problem& problem, const BackwardLaunch& last) {
  if (!sums_dq(last.gradients)) return 0;
  const int most_unsummed = last.shape.traits.stores_lone_dq ? last.shape.rows : 0;
  if (!problem.packed) return problem.seqlen_k() > most_unsummed;
  double share = 0;
  for (const double length : kPackedLengths)
    share += length * problem.seqlen_k() > 1.0 * most_unsummed * problem.sequences ? length / 3 : 0;
  return share;
}

// Of a launch's steps, for what the rates leave out.
double slowdown(const Problem& problem, HeadDims dims, const BackwardLaunch& launch, int splits) {
  constexpr double kStoredDq = 1.3;       // goes out from registers, in every step
  constexpr double kNarrowBoxes = 1.15;   // in which TMA loads a width of 96, once for each launch
  constexpr double kUnevenSplits = 1.04;  // change heads from step to step, and so share less in L2
  const int group = problem.group_size();
  const double uneven = group % 2 == 0 && group % splits != 0 && splits % group != 0 ? kUnevenSplits : 1;
  if (sums_dq(launch.gradients)) return summed_share(problem, launch) == 0 ? kStoredDq * uneven : uneven;
  const bool waits_for_boxes = launch.shape.traits.persistent && dims.qk == 96 && problem.seqlen_k() <= 512;
  return waits_for_boxes ? kNarrowBoxes * uneven : uneven;
}

double queries_of(const Problem& problem) {
  return 1.0 * problem.batch * problem.heads_q * problem.seqlen_q();
}
double keys_of(const Problem& problem) { return 1.0 * problem.batch * problem.heads_kv * problem.seqlen_k(); }

}  // namespace

BlockCensus BlockCensus::of(const Problem& problem, BlockShape shape, bool rows_are_queries) {
  BlockCensus census{};
  const auto add = [&](const Band& of_queries, double sequences) {
    const Band band = rows_are_queries ? of_queries : of_queries.transposed();
    add_blocks(census, band, sequences, shape, !problem.packed && band.last_row_is_longest());
  };
  if (problem.packed) {
    const double sequences = max_of(problem.sequences, 1);
    for (const double length : kPackedLengths)
      add(band_of_share(problem.band, min_of(length / sequences, 1.0)), sequences / 3);
  } else {
    add(problem.band, problem.batch);
  }
  return census;
}

double forward_time(const Problem& problem, const DeviceInfo& device, HeadDims dims, BlockShape shape) {
  const BlockCensus census = BlockCensus::of(problem, shape, true);
  const Launch launch{problem, device, kForward, census, shape, true};
  const bool breaks_chains = shape.rows > 128 && (!problem.band.is_full() || problem.has_mask);
  const double compute =
      launch.time(launch.step(dims.qk + dims.v, 1), launch.block(dims) + breaks_chains * kBrokenChain).end;
  const double bytes = (queries_of(problem) + keys_of(problem)) * 2 * (problem.dims.qk + problem.dims.v);
  return overlapped(compute, bytes * kForwardByte / device.sm_count);
}

double chunk_time(const Problem& problem, const DeviceInfo& gpu, const KernelId& kernel, const Chunk& chunk) {
  constexpr double kStoring = 1.06;  // of the steps that make dQ
  constexpr double kStoredStep = 0.85, kStoredBlock = 4, kKeepingSums = 5, kGapBetweenLaunches = 3;
  const auto [first, end] = chunk.queries;
  Problem part = problem;
  part.batch = chunk.groups.end - chunk.groups.begin;
  part.heads_kv = 1, part.heads_q = problem.group_size();
  part.band = {end - first, problem.band.cols, problem.band.lo + first, problem.band.hi + first};

  const DeviceInfo device = as_seen_by(kernel, gpu);
  const BlockShape shape = backward_tiles(kernel.dims, problem.tier, Gradients::kQueryAndScores);
  const BlockCensus of_queries = BlockCensus::of(part, shape, true);
  const Launch storing{part, device, kBackward, of_queries, shape, true};
  const double step = storing.step(channels_of(Gradients::kQuery, kernel.dims), 0.2) * kStoring;
  const double storing_time = storing.time(step, storing.block(kernel.dims)).end;

  part.batch *= results_from_scores(kernel.dims);
  const BlockCensus of_keys = BlockCensus::of(part, kStoredTiles, false);
  const Launch reading{part, gpu, kBackward, of_keys, kStoredTiles, false};
  const double block = kStoredBlock + (end - first < problem.seqlen_q() ? kKeepingSums : 0);
  return storing_time + reading.time(kStoredStep, block).end + 2 * kGapBetweenLaunches;
}

double time_with_stored_scores(const Problem& problem, const DeviceInfo& device, double launches) {
  const auto [qk, v] = problem.dims;
  const double queries = queries_of(problem);
  const double bytes = 4 * (queries + keys_of(problem)) * (qk + v) + 2 * queries * qk;
  return overlapped(launches, bytes * kBackwardByte / device.sm_count) +
         queries * 5 * v * kPassByte / device.sm_count + 3 * kSmallLaunch;
}

BackwardCost::BackwardCost(const Problem& problem, const DeviceInfo& device, HeadDims dims,
                           const std::vector<BackwardLaunch>& launches)
    : problem_(problem), device_(device), dims_(dims), launches_(launches), census_{} {
  for (size_t i = 0; i < launches.size(); ++i)
    census_[i] = BlockCensus::of(problem, launches[i].shape, holds_queries(launches[i].gradients));
}

double BackwardCost::time(int splits) const {
  constexpr double kTailHidden = 0.22;  // by the launch before, where launches overlap
  double busy = 0, end = 0;
  for (size_t i = 0; i < launches_.size(); ++i) {
    const auto& [gradients, shape] = launches_[i];
    if (census_[i].blocks == 0) continue;
    const bool queries = holds_queries(gradients), sums = sums_dq(gradients);
    const Launch launch{problem_, device_, kBackward, census_[i], shape, queries, queries ? 1 : splits};
    const double step = launch.step(channels_of(gradients, dims_), sums ? 0 : 0.2) *
                        slowdown(problem_, dims_, launches_[i], launch.splits);
    const Launch::Time own =
        launch.time(max_of(step, step_from_memory(launch, dims_, sums)), launch.block(dims_));
    end = shape.traits.overlaps_launches
              ? max_of(end, busy + own.end - kTailHidden * min_of(own.end - own.busy, busy))
              : end + own.end;
    busy += own.busy;
  }

  const auto [qk, v] = problem_.dims;
  const double queries = queries_of(problem_), key_entries = keys_of(problem_) * (qk + v);
  const double summed = summed_share(problem_, launches_.back()),
               partial_bytes = splits > 1 ? 4.0 * splits : 0;
  const double main_bytes = launches_.size() * 2 * (queries * (qk + v) + key_entries) +
                            queries * qk * (2 + 6 * summed) + key_entries * max_of(partial_bytes, 2.0);
  // Making the terms, clearing and rounding the sums of dQ, and adding the splits. Small sums stay in L2.
  const double sums_missed = min_of(8 * queries * qk / device_.l2_bytes, 1.0);
  const double pass_bytes =
      queries * (5 * v + 10 * qk * summed * sums_missed) + (splits > 1) * key_entries * (partial_bytes + 2);
  const int passes = 3 + (summed > 0) + (splits > 1);
  return overlapped(end, main_bytes * kBackwardByte / device_.sm_count) +
         pass_bytes * kPassByte / device_.sm_count + passes * kSmallLaunch;
}

// The splits' fp32 sums stay small: they fill a few waves, or take about as much memory as the sums of dQ.
int BackwardCost::best_splits() const {
  constexpr int kMostWaves = 4;
  const BlockCensus& last = census_[launches_.size() - 1];
  const bool fits_indices = keys_of(problem_) * max_of(dims_.qk, dims_.v) < kMaxLength;
  if (holds_queries(launches_.back().gradients) || problem_.seqlen_k() == 0 || !fits_indices) return 1;
  const double per_wave = device_.sm_count / (last.blocks * problem_.heads_kv);
  const bool may_take_memory = !problem_.deterministic && problem_.seqlen_q() >= problem_.seqlen_k();
  const double by_group = may_take_memory ? ceil_div(problem_.group_size(), 2) : 1;
  const double most =
      min_of(max_of(kMostWaves * per_wave, by_group), 1.0 * last.longest * problem_.group_size());

  int best = 1;
  double best_time = time(1);
  const auto consider = [&](int splits) {
    if (splits < 2 || splits > most) return;
    if (const double own = time(splits); own < best_time) best = splits, best_time = own;
  };
  for (int splits = 2; splits <= most; splits += splits < 8 ? 1 : splits / 2) consider(splits);
  consider(static_cast<int>(per_wave));
  return best;
}

}  // namespace flash_ext::attention
