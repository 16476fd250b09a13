// Which launches make the gradients, and their scratch memory.
#pragma once

#include <vector>

#include "attention/plan/bias_plan.h"
#include "attention/plan/cost_model.h"
#include "attention/plan/short_plan.h"

namespace flash_ext::attention {

struct BackwardLaunchPlan : LaunchPlan {
  Gradients gradients;
  Chunk chunk = {};  // where scores are stored
};

struct BackwardPlan {
  std::vector<BackwardLaunchPlan> launches;  // up to three, or two for each chunk
  Part tickets_of_chunks;
  BackwardLaunchPlan deltas;  // before those; it has no CTA if no delta is ever corrected
  LaunchPlan passes;
  int splits;              // CTAs that share one key block's queries
  bool sums_in_fours;      // see FamilyTraits
  ShortPlan short_launch;  // If it takes all sequences, it replaces all those.
  BiasTablePlan bias_by_query, bias_by_key;
  BiasPlan bias;
  BackwardParts parts;
  Workspace workspace;

  bool stores_scores() const { return parts.stored.scores.bytes > 0; }
};

// The problem must have queries.
BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel);

// The same for any tiles and launches, but with no launch for deltas.
BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, HeadDims dims,
                           const std::vector<BackwardLaunch>& launches);

}  // namespace flash_ext::attention
