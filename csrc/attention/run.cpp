#include "attention/run.h"

#include "attention/passes/cache_passes.h"
#include "attention/passes/passes.h"

namespace flash_ext::attention {
namespace {

Status fill_tables(const Params& params, const Schedule& schedule, cudaStream_t stream) {
  if (schedule.places != nullptr) FLASH_EXT_RETURN_IF_ERROR(place_packed_blocks(params, schedule, stream));
  if (schedule.ranges != nullptr) FLASH_EXT_RETURN_IF_ERROR(summarize_key_ranges(params, schedule, stream));
  return schedule.mask.data != nullptr ? summarize_mask(params, schedule, stream) : Status{};
}

// Without keys, the launches that hold them have no CTA. They come last.
template <class Visit>
Status for_each_launch(const BackwardPlan& plan, Visit visit) {
  for (int index = 0; index < plan.launch_count && plan.launches[index].ctas > 0; ++index) {
    FLASH_EXT_RETURN_IF_ERROR(visit(plan.launches[index]));
  }
  return {};
}

Counters counters_of(const BackwardPlan& plan, char* workspace) {
  Counters counters{plan.parts.any_shift.in<int>(workspace), plan.deltas.has_work.in<int>(workspace),
                    plan.deltas.ticket_counter.in<int>(workspace)};
  for (int index = 0; index < plan.launch_count; ++index) {
    counters.pointers[3 + index] = plan.launches[index].ticket_counter.in<int>(workspace);
  }
  return counters;
}

}  // namespace

Status run_forward(const ForwardParams& params, const ForwardPlan& plan, ForwardLauncher launch_main,
                   cudaStream_t stream) {
  const Schedule schedule = plan.launch.schedule_in(params.workspace);
  FLASH_EXT_RETURN_IF_ERROR(fill_tables(params, schedule, stream));
  if (schedule.ticket_counter != nullptr) {
    FLASH_EXT_RETURN_IF_ERROR(clear_counters({schedule.ticket_counter}, stream));
  }
  return launch_main(params, plan.launch, stream);
}

Status run_backward(const BackwardParams& params, const BackwardPlan& plan, BackwardLauncher launch_main,
                    cudaStream_t stream) {
  const BackwardTensors tensors = plan.parts.in(params);
  FLASH_EXT_RETURN_IF_ERROR(clear_counters(counters_of(plan, params.workspace), stream));
  FLASH_EXT_RETURN_IF_ERROR(fill_tables(params, plan.passes.schedule_in(params.workspace), stream));
  FLASH_EXT_RETURN_IF_ERROR(for_each_launch(plan, [&](const BackwardLaunchPlan& launch) {
    return fill_tables(params, launch.schedule_in(params.workspace), stream);
  }));
  FLASH_EXT_RETURN_IF_ERROR(prepare_backward(params, plan, stream));
  if (plan.deltas.ctas > 0) {
    FLASH_EXT_RETURN_IF_ERROR(fill_tables(params, plan.deltas.schedule_in(params.workspace), stream));
    FLASH_EXT_RETURN_IF_ERROR(launch_main(params, plan.deltas, tensors, stream));
  }
  // Nothing may come between these, since some do not wait for earlier kernels.
  FLASH_EXT_RETURN_IF_ERROR(for_each_launch(
      plan, [&](const BackwardLaunchPlan& launch) { return launch_main(params, launch, tensors, stream); }));
  if (plan.parts.dq_sums.bytes > 0) FLASH_EXT_RETURN_IF_ERROR(round_query_gradient(params, plan, stream));
  if (plan.splits > 1) FLASH_EXT_RETURN_IF_ERROR(sum_partial_gradients(params, plan, stream));
  if (params.dsinks != nullptr) FLASH_EXT_RETURN_IF_ERROR(make_sink_gradient(params, plan, stream));
  return params.dbias.data != nullptr ? make_bias_gradient(params, plan, stream) : Status{};
}

Status run_decode(const DecodeParams& params, const DecodePlan& plan, DecodeLauncher launch_main,
                  cudaStream_t stream) {
  FLASH_EXT_RETURN_IF_ERROR(launch_main(params, plan, stream));
  return plan.merge_teams > 0 ? merge_splits(params, plan, stream) : Status{};
}

}  // namespace flash_ext::attention
