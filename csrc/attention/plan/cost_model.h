// Estimates of time, by which the planner chooses among tiles, launches and splits. They are in microseconds
// on an SM of an H100, and only their order matters. docs/architecture.md says how the constants were fitted.
#pragma once

#include <vector>

#include "attention/plan/plan.h"

namespace flash_ext::attention {

// A launch's blocks for one head, in all sequences.
struct BlockCensus {
  double blocks;
  double steps;
  double filled_steps;  // in which a block that is partly empty counts for less
  int longest;          // block, in steps

  static BlockCensus of(const Problem& problem, BlockShape shape, bool rows_are_queries);
  bool is_uneven() const { return longest * blocks > 1.25 * steps; }
};

// `dims` are those of the kernel.
double forward_time(const Problem& problem, const DeviceInfo& device, HeadDims dims, BlockShape shape);

struct BackwardLaunch {
  Gradients gradients;
  BlockShape shape;
};

// Of the two launches for a chunk whose scores are stored, and of the whole pass if all those take
// `launches`.
double chunk_time(const Problem& problem, const DeviceInfo& gpu, const KernelId& kernel, const Chunk& chunk);
double time_with_stored_scores(const Problem& problem, const DeviceInfo& device, double launches);

// Of a whole backward pass with these main launches.
class BackwardCost {
 public:
  BackwardCost(const Problem& problem, const DeviceInfo& device, HeadDims dims,
               const std::vector<BackwardLaunch>& launches);

  // The number of CTAs to share each key block's queries with which the pass ends soonest.
  int best_splits() const;
  double time(int splits) const;

 private:
  const Problem& problem_;
  const DeviceInfo& device_;
  HeadDims dims_;
  const std::vector<BackwardLaunch>& launches_;
  BlockCensus census_[3];
};

}  // namespace flash_ext::attention
