#include "attention/plan/eight_bit_plan.h"

#include "attention/plan/cost_model.h"

namespace flash_ext::attention {
namespace {

EightBitCodes layout_of(const Problem& problem) {
  return {CodeTiles<QueryTile>::of(problem, problem.heads_q, problem.seqlen_q()),
          CodeTiles<KeyAndValueCodes>::of(problem, problem.heads_kv, problem.seqlen_k()), nullptr};
}

}  // namespace

// Under a dense mask that varies by query, keys of padding could not be kept out of the scales.
bool can_take_eight_bits(const Problem& problem, const KernelId& usual) {
  return problem.eight_bits != EightBits::kNever && eight_bit_kernel(usual).has(Pass::kEightBit) &&
         problem.dims.fits_in(kEightBitDims) && problem.tier == Tier::kPlain && !problem.mask_axes.query &&
         problem.source == KeySource::kTensors && problem.seqlen_k() > 0;
}

bool do_eight_bits_pay(const Problem& problem, const DeviceInfo& device, const KernelId& usual,
                       BlockShape usual_shape) {
  // Timed on an H200. Times are in microseconds.
  constexpr double kSteps = 0.82;          // beside those in 16 bits at the same width
  constexpr double kBlock = 2;             // more for each, on one SM
  constexpr double kBytesPerTime = 2.8e6;  // of the pass that makes the codes
  constexpr double kLaunches = 45;
  if (problem.block_size != 0 && problem.block_size != kCodeKeys) return false;
  // How much these leave visible is on the device, so the gain must not depend on its being much.
  const double visible = problem.block_size != 0 ? 0.125 : problem.has_key_range ? 0.25 : 1;
  const double in_16_bits = forward_time(problem, device, usual.dims, usual_shape);
  const double blocks = BlockCensus::of(problem, kEightBitTiles, true).blocks * problem.heads_q;
  const double steps = kSteps * forward_time(problem, device, kEightBitDims, kEightBitTiles);
  const double rows = problem.batch * (1.0 * problem.heads_q * problem.seqlen_q() +
                                       2.0 * problem.heads_kv * problem.seqlen_k());
  const double extra =
      kBlock * blocks / device.sm_count + 3 * kCodeChannels * rows / kBytesPerTime + kLaunches;
  return visible * (in_16_bits - steps) > extra;
}

EightBitPlan EightBitPlan::of(const Problem& problem, const DeviceInfo& device, Workspace& workspace) {
  Problem every_key = problem;
  every_key.has_key_range = every_key.has_mask = false;
  const Cut cut{false, 0, 1, problem.packed ? most_packed_blocks(problem, problem.seqlen_k(), kCodeKeys) : 0};
  const EightBitCodes layout = layout_of(problem);
  return {plan_launch(every_key, device, BlockShape(kCodeKeys), cut, workspace),
          workspace.reserve<QueryTile>(layout.queries.count(problem)),
          workspace.reserve<KeyAndValueCodes>(layout.keys.count(problem)),
          workspace.reserve<HeadStatistics>(EightBitCodes::count_of_statistics(problem))};
}

EightBitCodes EightBitPlan::codes_in(const Problem& problem, char* workspace) const {
  EightBitCodes codes = layout_of(problem);
  codes.queries.data = queries.in<QueryTile>(workspace);
  codes.keys.data = keys.in<KeyAndValueCodes>(workspace);
  codes.statistics = statistics.in<HeadStatistics>(workspace);
  return codes;
}

}  // namespace flash_ext::attention
