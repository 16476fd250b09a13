#include "int4/linear/mma/plan.h"

#include <limits>

namespace flash_ext::linear::mma {
namespace {

constexpr int kMaxSplits = 8;

// In clocks of one SM.
constexpr double kDecodeWord = 24, kMultiplyWord = 5;  // a warp's, the second for each tile of tokens
constexpr double kStartAndFinish = 3000, kAddParts = 3500;
constexpr double kBytesPerClock = 32;
// A scheduler with one warp idles while that waits for its own results.
constexpr double kLeastBusyWarps = 1.7;

double estimated_clocks(const Plan& plan, const Sizes& sizes, const DeviceInfo& device) {
  const int words_per_lane = kSquadRows * plan.step_columns / 8 / kSquadThreads;
  const double computing = max_of<double>(plan.squads, kLeastBusyWarps) * words_per_lane *
                           (kDecodeWord + kMultiplyWord * plan.token_tiles);
  const int loaded_tokens = min_of(plan.tokens(), sizes.tokens);
  const double loading = (plan.rows() / 2 + 2 * loaded_tokens) * plan.step_columns / kBytesPerClock;
  const double step = plan.stages > 2 ? max_of(computing, loading) : computing + loading / 2;
  const int steps = ceil_div(ceil_div(sizes.width, plan.step_columns), plan.splits);

  const int64_t ctas = ceil_div<int64_t>(sizes.outputs, plan.rows()) *
                       ceil_div<int64_t>(sizes.tokens, plan.tokens()) * plan.splits;
  const double clocks = ceil_div<int64_t>(ctas, device.sm_count) * (kStartAndFinish + steps * step);
  if (plan.splits == 1) return clocks;
  const double part_bytes = 4.0 * plan.splits * sizes.tokens * sizes.outputs;
  return clocks + kAddParts + 2 * part_bytes / (kBytesPerClock * device.sm_count);
}

}  // namespace

Plan make_plan(const Sizes& sizes, const DeviceInfo& device) {
  Plan best = {};
  double least_clocks = std::numeric_limits<double>::infinity();
  for (int token_tiles = 1; token_tiles <= kMaxTokenTiles; token_tiles *= 2) {
    for (int squads = 1; squads <= max_squads_for(token_tiles); ++squads) {
      Plan plan = {token_tiles, step_columns_for(token_tiles), squads, kMaxStages, 1};
      while (plan.stages > 2 && plan.smem_bytes() > device.smem_per_block) --plan.stages;
      if (plan.smem_bytes() > device.smem_per_block) continue;
      for (; plan.splits <= kMaxSplits; ++plan.splits) {
        const double clocks = estimated_clocks(plan, sizes, device);
        if (clocks < least_clocks) best = plan, least_clocks = clocks;
      }
    }
  }
  return best;
}

}  // namespace flash_ext::linear::mma
