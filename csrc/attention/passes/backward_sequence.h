// The launches of one backward pass, in the order of the plan. Every family runs this sequence.
#pragma once

#include <type_traits>

#include "attention/passes/passes.h"
#include "attention/plan/plan.h"

namespace flash_ext::attention {

// Calls launch_main(gradients, index) for each launch of the plan, with `gradients` as a compile-time
// constant.
template <bool kDkAndDvTogether, class LaunchMain>
Status run_backward(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream,
                    LaunchMain launch_main) {
  constexpr Gradients kKeyGradients = kDkAndDvTogether ? Gradients::kKeyAndValue : Gradients::kKey;
  FLASH_EXT_RETURN_IF_ERROR(prepare_backward(params, plan.workspace, stream));
  FLASH_EXT_RETURN_IF_ERROR(launch_main(std::integral_constant<Gradients, Gradients::kQuery>{}, 0));
  FLASH_EXT_RETURN_IF_ERROR(launch_main(std::integral_constant<Gradients, kKeyGradients>{}, 1));
  if constexpr (!kDkAndDvTogether) {
    FLASH_EXT_RETURN_IF_ERROR(launch_main(std::integral_constant<Gradients, Gradients::kValue>{}, 2));
  }
  return plan.splits > 1 ? sum_partial_gradients(params, plan.workspace, plan.splits, stream) : Status{};
}

}  // namespace flash_ext::attention
