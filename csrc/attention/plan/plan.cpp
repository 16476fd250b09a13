#include "attention/plan/plan.h"

#include <algorithm>

#include "attention/instances/table.h"

namespace flash_ext::attention {
namespace {

int64_t bytes_per_row(const Problem& problem) {
  return int64_t{problem.dims.qk + problem.dims.v} * size_of(problem.dtype);
}

// Blocks of the band's rows, longest first. `streamed_bytes` is what all the items of one group read.
LaunchPlan plan_blocks(const Problem& problem, const DeviceInfo& device, const Tiles& tiles, const Band& band,
                       int members, int64_t streamed_bytes) {
  WorkOrder order{};
  order.groups = problem.batch * problem.heads_kv;
  order.heads_kv = problem.heads_kv;
  order.members = members;
  order.blocks = ceil_div(band.rows, tiles.rows());

  // Blocks line up with the end where rows are longest, so that the partly empty block is the cheapest.
  const auto length_of = [&](int row) { return band.seen_by(row).end - band.seen_by(row).begin; };
  const bool last_is_longest = length_of(band.rows - 1) > length_of(0);
  order.longest_block_row = last_is_longest ? round_up(band.rows, 64) - tiles.rows() : 0;
  order.row_step = last_is_longest ? -tiles.rows() : tiles.rows();

  const int ctas = std::min(order.size(), device.sm_count);
  const bool ragged = order.blocks > 1 && round_up(band.rows, 64) % tiles.rows() != 0;
  order.draws_tickets = order.size() > ctas && (!band.is_full() || ragged);

  order.groups_per_section = 1;
  if (!band.is_full()) {
    // With two items for each SM, a section's short blocks can even out its long ones.
    const int to_balance = ceil_div(2 * device.sm_count, order.members * order.blocks);
    const int64_t to_fill_l2 = device.l2_bytes / 3 / streamed_bytes;
    order.groups_per_section =
        static_cast<int>(std::min<int64_t>(order.groups, std::max<int64_t>(to_balance, to_fill_l2)));
  }
  return {tiles, order, ctas};
}

}  // namespace

std::string KernelId::name() const {
  const std::string v_width = dims.v == dims.qk ? "" : "_" + std::to_string(dims.v);
  return "hdim" + std::to_string(dims.qk) + v_width + "_" + name_of(dtype) + "_sm" +
         std::to_string(static_cast<int>(family));
}

Status choose_kernel(const Problem& problem, const DeviceInfo& device, KernelId& kernel) {
  if (device.capability != 90) {
    return Status::error("the attention kernels need a Hopper GPU (sm_90), and this one is sm_" +
                         std::to_string(device.capability));
  }
  if (size_of(problem.dtype) != 2) {
    return Status::error(std::string("the attention kernels take fp16 or bf16, not ") +
                         name_of(problem.dtype));
  }
  for (const HeadDims dims : kKernelHeadDims) {
    if (!problem.dims.fits_in(dims)) continue;
    kernel = {Family::kSm90, problem.dtype, dims};
    return {};
  }
  return Status::error("no attention kernel holds head dims " + std::to_string(problem.dims.qk) + " and " +
                       std::to_string(problem.dims.v) + "; the limit is 256");
}

LaunchPlan plan_query_blocks(const Problem& problem, const DeviceInfo& device, const Tiles& tiles) {
  return plan_blocks(problem, device, tiles, problem.band, problem.group_size(),
                     problem.seqlen_k() * bytes_per_row(problem));
}

LaunchPlan plan_key_blocks(const Problem& problem, const DeviceInfo& device, const Tiles& tiles, int splits) {
  return plan_blocks(problem, device, tiles, problem.band.transposed(), splits,
                     bytes_per_row(problem) * problem.seqlen_q() * problem.group_size());
}

// Few keys or few KV heads give too few key blocks to keep the SMs busy. Splitting their queries helps, at
// the price of fp32 partial sums, whose memory stays bounded because this happens only below a few waves.
int choose_splits(const Problem& problem, const DeviceInfo& device, const Tiles& tiles) {
  constexpr int kMaxWaves = 4;
  constexpr int kOverheadSteps = 8;  // what a split's partial sums cost, counted in steps
  const int64_t items =
      int64_t{problem.batch} * problem.heads_kv * ceil_div(problem.seqlen_k(), tiles.rows());
  const Band band = problem.band.transposed();
  const int64_t longest_steps =
      int64_t{problem.group_size()} *
      std::max(band.tiles_for({0, tiles.rows()}, tiles.cols).count,
               band.tiles_for({band.rows - tiles.rows(), band.rows}, tiles.cols).count);

  const auto cost_of = [&](int64_t splits) {
    // Under a mask, blocks are half as long on average, and two of them share a wave.
    const int64_t waves = ceil_div<int64_t>(items * splits, device.sm_count * (band.is_full() ? 1 : 2));
    return waves * (ceil_div(longest_steps, splits) + (splits > 1 ? kOverheadSteps : 0));
  };
  int best = 1;
  for (int splits = 2; items * splits <= kMaxWaves * device.sm_count && splits <= longest_steps; ++splits) {
    if (cost_of(splits) * 11 < cost_of(best) * 10) best = splits;
  }
  return best;
}

LaunchPlan plan_forward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
  return plan_query_blocks(problem, device, forward_tiles(kernel.dims));
}

BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
  const bool together = makes_dk_and_dv_together(kernel.dims);
  const Gradients key_gradients = together ? Gradients::kKeyAndValue : Gradients::kKey;

  BackwardPlan plan{};
  plan.splits = choose_splits(problem, device, backward_tiles(kernel.dims, key_gradients));
  plan.workspace = BackwardWorkspace::of(problem, plan.splits);
  const auto add_launch = [&](Gradients gradients) {
    const Tiles tiles = backward_tiles(kernel.dims, gradients);
    plan.launches[plan.launch_count++] = {gradients == Gradients::kQuery
                                              ? plan_query_blocks(problem, device, tiles)
                                              : plan_key_blocks(problem, device, tiles, plan.splits),
                                          gradients};
  };
  add_launch(Gradients::kQuery);
  add_launch(key_gradients);
  if (!together) add_launch(Gradients::kValue);
  return plan;
}

}  // namespace flash_ext::attention
