#include "attention/plan/plan.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "attention/instances/table.h"

namespace flash_ext::attention {
namespace {

int64_t bytes_per_row(const Problem& problem) {
  return int64_t{problem.dims.qk + problem.dims.v} * size_of(problem.dtype);
}

// Blocks of the band's rows, longest first. `streamed_bytes` is what all the items of one group read.
LaunchPlan plan_blocks(const Problem& problem, const DeviceInfo& device, BlockShape shape, const Band& band,
                       int members, int64_t streamed_bytes) {
  WorkOrder order{};
  order.groups = problem.batch * problem.heads_kv;
  order.heads_kv = problem.heads_kv;
  order.members = members;
  order.blocks = ceil_div(band.rows, shape.rows);

  // Blocks line up with the end where rows are longest, so that the partly empty block is the cheapest.
  const int padded_rows = round_up(band.rows, std::gcd(shape.rows, 64));
  const auto length_of = [&](int row) { return band.seen_by(row).end - band.seen_by(row).begin; };
  const bool last_is_longest = length_of(band.rows - 1) > length_of(0);
  order.longest_block_row = last_is_longest ? padded_rows - shape.rows : 0;
  order.row_step = last_is_longest ? -shape.rows : shape.rows;

  const int ctas = shape.persistent ? std::min(order.size(), device.sm_count) : order.size();
  const bool ragged = order.blocks > 1 && padded_rows % shape.rows != 0;
  order.draws_tickets = order.size() > ctas && (!band.is_full() || ragged);

  order.groups_per_section = 1;
  if (!band.is_full()) {
    // With two items for each SM, a section's short blocks can even out its long ones.
    const int to_balance = ceil_div(2 * device.sm_count, order.members * order.blocks);
    const int64_t to_fill_l2 = device.l2_bytes / 3 / streamed_bytes;
    order.groups_per_section =
        static_cast<int>(std::min<int64_t>(order.groups, std::max<int64_t>(to_balance, to_fill_l2)));
  }
  return {shape, order, ctas};
}

// Hopper's instructions exist on Hopper alone. The others run on every later GPU, through their PTX.
bool can_run(const DeviceInfo& device, Family family) {
  if (family == Family::kSm90) return device.capability == 90;
  return device.capability >= arch_of(family) && device.smem_per_block >= shared_memory_limit(family);
}

Status choose_family(const DeviceInfo& device, Family& chosen) {
  constexpr Family kBestFirst[] = {Family::kSm90, Family::kSm80, Family::kSm86, Family::kSm75};
  const char* const variable = std::getenv("FLASH_EXT_FORCE_ARCH");
  const std::string forced = variable != nullptr ? variable : "";
  std::string choices;
  for (const Family family : kBestFirst) {
    if (!can_run(device, family)) continue;
    const std::string number = std::to_string(static_cast<int>(family));
    if (forced.empty() || forced == number) {
      chosen = family;
      return {};
    }
    choices += (choices.empty() ? "" : ", ") + number;
  }
  const std::string gpu = "sm_" + std::to_string(device.capability);
  if (choices.empty())
    return Status::error("the attention kernels need sm_75 or newer, and this GPU is " + gpu);
  return Status::error("FLASH_EXT_FORCE_ARCH is '" + forced + "'; on this " + gpu +
                       " GPU, unset it or use one of " + choices);
}

BlockShape backward_shape(const KernelId& kernel, Gradients gradients) {
  if (kernel.family == Family::kSm90) return backward_tiles(kernel.dims, gradients);
  return mma::backward_tiles(kernel.family, kernel.dims, gradients);
}

}  // namespace

std::string KernelId::name() const {
  const std::string v_width = dims.v == dims.qk ? "" : "_" + std::to_string(dims.v);
  return "hdim" + std::to_string(dims.qk) + v_width + "_" + name_of(dtype) + "_sm" +
         std::to_string(static_cast<int>(family));
}

Status choose_kernel(const Problem& problem, const DeviceInfo& device, KernelId& kernel) {
  Family family{};
  FLASH_EXT_RETURN_IF_ERROR(choose_family(device, family));
  if (size_of(problem.dtype) != 2) {
    return Status::error(std::string("the attention kernels take fp16 or bf16, not ") +
                         name_of(problem.dtype));
  }
  if (family == Family::kSm75 && problem.dtype == DType::kBFloat16) {
    return Status::error("sm_75 has no bf16 tensor cores; use fp16 (torch.float16) for attention");
  }
  for (const HeadDims dims : kKernelHeadDims) {
    if (!problem.dims.fits_in(dims)) continue;
    kernel = {family, problem.dtype, dims};
    return {};
  }
  return Status::error("no attention kernel holds head dims " + std::to_string(problem.dims.qk) + " and " +
                       std::to_string(problem.dims.v) + "; the limit is 256");
}

LaunchPlan plan_query_blocks(const Problem& problem, const DeviceInfo& device, BlockShape shape) {
  return plan_blocks(problem, device, shape, problem.band, problem.group_size(),
                     problem.seqlen_k() * bytes_per_row(problem));
}

LaunchPlan plan_key_blocks(const Problem& problem, const DeviceInfo& device, BlockShape shape, int splits) {
  return plan_blocks(problem, device, shape, problem.band.transposed(), splits,
                     bytes_per_row(problem) * problem.seqlen_q() * problem.group_size());
}

// Few keys or few KV heads give too few key blocks to keep the SMs busy. Splitting their queries helps, at
// the price of fp32 partial sums, whose memory stays bounded because this happens only below a few waves.
int choose_splits(const Problem& problem, const DeviceInfo& device, BlockShape shape) {
  constexpr int kMaxWaves = 4;
  constexpr int kOverheadSteps = 8;  // what a split's partial sums cost, counted in steps
  const int64_t items = int64_t{problem.batch} * problem.heads_kv * ceil_div(problem.seqlen_k(), shape.rows);
  const Band band = problem.band.transposed();
  const int64_t longest_steps =
      int64_t{problem.group_size()} *
      std::max(band.tiles_for({0, shape.rows}, shape.cols).count,
               band.tiles_for({band.rows - shape.rows, band.rows}, shape.cols).count);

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
  if (kernel.family == Family::kSm90) return plan_query_blocks(problem, device, forward_tiles(kernel.dims));
  return plan_query_blocks(problem, device, mma::forward_tiles(kernel.family, kernel.dims));
}

BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel) {
  const bool together = kernel.family == Family::kSm90
                            ? makes_dk_and_dv_together(kernel.dims)
                            : mma::makes_dk_and_dv_together(kernel.family, kernel.dims);
  const Gradients key_gradients = together ? Gradients::kKeyAndValue : Gradients::kKey;

  BackwardPlan plan{};
  plan.splits = choose_splits(problem, device, backward_shape(kernel, key_gradients));
  plan.workspace = BackwardWorkspace::of(problem, plan.splits);
  const auto add_launch = [&](Gradients gradients) {
    const BlockShape shape = backward_shape(kernel, gradients);
    plan.launches[plan.launch_count++] = {gradients == Gradients::kQuery
                                              ? plan_query_blocks(problem, device, shape)
                                              : plan_key_blocks(problem, device, shape, plan.splits),
                                          gradients};
  };
  add_launch(Gradients::kQuery);
  add_launch(key_gradients);
  if (!together) add_launch(Gradients::kValue);
  return plan;
}

}  // namespace flash_ext::attention
