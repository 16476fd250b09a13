#include "attention/run.h"

#include "attention/passes/passes.h"
#include "common/cuda_status.h"

namespace flash_ext::attention {
namespace {

Status summarize_masks(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  if (schedule.ranges != nullptr) FLASH_EXT_RETURN_IF_ERROR(summarize_key_ranges(params, schedule, stream));
  return schedule.mask.data != nullptr ? summarize_mask(params, schedule, stream) : Status{};
}

Status fill_bias_table(Params& params, const BiasTablePlan& plan, bool rows_are_queries,
                       cudaStream_t stream) {
  if (plan.memory.bytes == 0) return {};
  BiasTable& table = rows_are_queries ? params.options.bias.by_query : params.options.bias.by_key;
  table = plan.table;
  table.data = plan.memory.in<float>(params.workspace);
  return arrange_bias(params, rows_are_queries, stream);
}

// Without keys, the launches that hold them have no CTA.
template <class Visit>
Status for_each_launch(const BackwardPlan& plan, Visit visit) {
  for (const BackwardLaunchPlan& launch : plan.launches) {
    if (launch.ctas > 0) FLASH_EXT_RETURN_IF_ERROR(visit(launch));
  }
  return {};
}

Status clear_backward_counters(const BackwardPlan& plan, char* workspace, cudaStream_t stream) {
  Counters counters{plan.parts.any_shift.in<int>(workspace), plan.deltas.has_work.in<int>(workspace),
                    plan.deltas.ticket_counter.in<int>(workspace)};
  if (const Part& tickets = plan.tickets_of_chunks; tickets.bytes > 0) {
    FLASH_EXT_RETURN_IF_ERROR(cuda_status(
        cudaMemsetAsync(tickets.in<char>(workspace), 0, tickets.bytes, stream), "clearing counters"));
  } else if (!plan.stores_scores()) {
    for (size_t index = 0; index < plan.launches.size(); ++index)
      counters.pointers[3 + index] = plan.launches[index].ticket_counter.in<int>(workspace);
  }
  return clear_counters(counters, stream);
}

Status place_backward_blocks(const Params& params, const BackwardPlan& plan, cudaStream_t stream) {
  Schedules schedules{};
  const auto add = [&](const LaunchPlan& launch) {
    if (launch.ctas > 0) schedules.each[schedules.count++] = launch.schedule_in(params.workspace);
  };
  add(plan.passes), add(plan.deltas);
  for (const LaunchPlan& launch : plan.launches) add(launch);
  return place_blocks(params, schedules, plan.short_launch.list_in(params.workspace), stream);
}

// Plans on the device what the host could not. After it, every index of a cache has been checked.
Status prepare_forward(ForwardParams& params, const ForwardPlan& plan, Schedule& schedule,
                       cudaStream_t stream) {
  char* const workspace = params.workspace;
  const bool checks_pages = params.cache.pages.table != nullptr && params.wrong_sequences == nullptr;
  const Placement placement{params.cache,
                            plan.decode.list_in(workspace),
                            plan.rule,
                            plan.merge.records_used.in<int>(workspace),
                            checks_pages ? plan.verdicts.in<bool>(workspace) : nullptr,
                            plan.short_launch.list_in(workspace)};
  if (params.problem.has_lengths_on_device())
    FLASH_EXT_RETURN_IF_ERROR(place_blocks(params, schedule, placement, stream));
  FLASH_EXT_RETURN_IF_ERROR(summarize_masks(params, schedule, stream));
  if (checks_pages) params.wrong_sequences = placement.verdicts;
  schedule.wrong_sequences = params.wrong_sequences;
  params.cache.reporter.record = nullptr;
  const bool needs_clearing = schedule.ticket_counter != nullptr && schedule.places == nullptr;
  return needs_clearing ? clear_counters({schedule.ticket_counter}, stream) : Status{};
}

Status run_in_eight_bits(ForwardParams params, const ForwardPlan& plan, const Schedule& schedule,
                         EightBitLauncher launch_main, cudaStream_t stream) {
  const Schedule key_blocks = plan.eight_bits.key_blocks.schedule_in(params.workspace);
  params.codes = plan.eight_bits.codes_in(params.problem, params.workspace);
  params.options.packing.reporter = {};  // Placing the blocks of queries has reported on the offsets.
  if (params.problem.packed)
    FLASH_EXT_RETURN_IF_ERROR(place_blocks(params, Schedules{{key_blocks}, 1}, ShortList{}, stream));
  return launch_main(params, schedule, key_blocks, plan.launch.ctas, stream);
}

Status run_decode(const ForwardParams& forward, const DecodePlan& plan, DecodeLauncher launch_main,
                  cudaStream_t stream) {
  DecodeParams params{forward.with_pages(), plan.workers, plan.list_in(forward.workspace)};
  params.parts = plan.merge.parts_in(params.workspace);
  FLASH_EXT_RETURN_IF_ERROR(launch_main(params, plan, stream));
  return plan.merge.ctas > 0 ? merge_splits(params, plan.merge, stream) : Status{};
}

Status run_tile_launches(const BackwardParams& params, const BackwardPlan& plan, BackwardLauncher launch_main,
                         cudaStream_t stream) {
  const BackwardTensors tensors = plan.parts.in(params);
  FLASH_EXT_RETURN_IF_ERROR(clear_backward_counters(plan, params.workspace, stream));
  if (params.problem.packed) FLASH_EXT_RETURN_IF_ERROR(place_backward_blocks(params, plan, stream));
  FLASH_EXT_RETURN_IF_ERROR(for_each_launch(plan, [&](const BackwardLaunchPlan& launch) {
    return summarize_masks(params, launch.schedule_in(params.workspace), stream);
  }));
  FLASH_EXT_RETURN_IF_ERROR(prepare_backward(params, plan, stream));
  if (plan.deltas.ctas > 0) {
    FLASH_EXT_RETURN_IF_ERROR(summarize_masks(params, plan.deltas.schedule_in(params.workspace), stream));
    FLASH_EXT_RETURN_IF_ERROR(launch_main(params, plan.deltas, tensors, stream));
  }
  // Nothing may come between these, since some do not wait for earlier kernels.
  FLASH_EXT_RETURN_IF_ERROR(for_each_launch(
      plan, [&](const BackwardLaunchPlan& launch) { return launch_main(params, launch, tensors, stream); }));
  if (plan.parts.dq_sums.bytes > 0) FLASH_EXT_RETURN_IF_ERROR(round_query_gradient(params, plan, stream));
  if (plan.splits > 1) FLASH_EXT_RETURN_IF_ERROR(sum_partial_gradients(params, plan, stream));
  return {};
}

// Tells the main kernels where dS goes.
Status prepare_bias_gradient(BackwardParams& params, const BiasPlan& plan, cudaStream_t stream) {
  if (plan.way != BiasPlan::Way::kStored && plan.way != BiasPlan::Way::kSummed) return {};
  BiasGradient& to =
      params.options.bias_gradient = {params.dbias, plan.way == BiasPlan::Way::kSummed, plan.like_table};
  if (to.is_summed) to.data = plan.sums.in<float>(params.workspace);
  if (!plan.clears) return {};
  const int64_t bytes = plan.entries * size_of(to.is_summed ? DType::kFloat32 : params.options.bias.dtype);
  return cuda_status(cudaMemsetAsync(to.data, 0, bytes, stream), "clearing the gradient of a bias");
}

}  // namespace

Status run_forward(ForwardParams params, const ForwardPlan& plan, const Launchers& launchers,
                   cudaStream_t stream) {
  FLASH_EXT_RETURN_IF_ERROR(fill_bias_table(params, plan.bias_table, true, stream));
  Schedule schedule = plan.launch.schedule_in(params.workspace);
  // Alone on an even batch, decoding needs no table and checks for itself.
  if (plan.launch.ctas > 0 || params.problem.packed)
    FLASH_EXT_RETURN_IF_ERROR(prepare_forward(params, plan, schedule, stream));
  if (plan.eight_bits.exists())
    return run_in_eight_bits(params, plan, schedule, launchers.eight_bits, stream);
  if (plan.launch.ctas > 0) {
    params.parts = plan.merge.parts_in(params.workspace);
    FLASH_EXT_RETURN_IF_ERROR(launchers.forward(params, schedule, plan.launch.ctas, stream));
    if (plan.merge.ctas > 0) FLASH_EXT_RETURN_IF_ERROR(merge_splits(params, plan.merge, stream));
  }
  if (plan.short_launch.ctas > 0) return launchers.of_short.forward(params, plan.short_launch, stream);
  return plan.decode.ctas > 0 ? run_decode(params, plan.decode, launchers.decode, stream) : Status{};
}

Status run_backward(BackwardParams params, const BackwardPlan& plan, const Launchers& launchers,
                    cudaStream_t stream) {
  FLASH_EXT_RETURN_IF_ERROR(prepare_bias_gradient(params, plan.bias, stream));
  FLASH_EXT_RETURN_IF_ERROR(fill_bias_table(params, plan.bias_by_query, true, stream));
  FLASH_EXT_RETURN_IF_ERROR(fill_bias_table(params, plan.bias_by_key, false, stream));
  float* const sink_shares = plan.parts.sink_shares.in<float>(params.workspace);
  if (!plan.short_launch.takes_all())
    FLASH_EXT_RETURN_IF_ERROR(run_tile_launches(params, plan, launchers.backward, stream));
  if (plan.short_launch.ctas > 0)
    FLASH_EXT_RETURN_IF_ERROR(launchers.of_short.backward(params, plan.short_launch, sink_shares, stream));
  if (params.dsinks != nullptr) FLASH_EXT_RETURN_IF_ERROR(make_sink_gradient(params, plan, stream));
  if (plan.bias.way == BiasPlan::Way::kPass)
    FLASH_EXT_RETURN_IF_ERROR(make_bias_gradient(params, plan, stream));
  return plan.bias.copies > 0 ? round_bias_gradient(params, plan.bias, stream) : Status{};
}

}  // namespace flash_ext::attention
