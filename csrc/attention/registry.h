// The kernels in this build. Each instance adds itself when the library loads, so a build for a subset of
// the table just links fewer files.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/plan/backward_plan.h"
#include "attention/plan/forward_plan.h"

namespace flash_ext::attention {

// Each starts one main kernel, of the problem's tier. run.h has the launches around it.
using ForwardLauncher = Status (*)(const ForwardParams&, const Schedule&, int ctas, cudaStream_t);
using BackwardLauncher = Status (*)(const BackwardParams&, const BackwardLaunchPlan&, const BackwardTensors&,
                                    cudaStream_t);
// This one also starts the passes that make the codes, for which it gets the blocks of keys.
using EightBitLauncher = Status (*)(const ForwardParams&, const Schedule&, const Schedule& key_blocks,
                                    int ctas, cudaStream_t);
using DecodeLauncher = Status (*)(const DecodeParams&, const DecodePlan&, cudaStream_t);

struct ShortLaunchers {
  Status (*forward)(const ForwardParams&, const ShortPlan&, cudaStream_t) = nullptr;
  Status (*backward)(const BackwardParams&, const ShortPlan&, float* sink_shares, cudaStream_t) = nullptr;
};

// These call `run` with the value as a compile-time constant.
template <class Run>
Status with_tier(Tier tier, Run run) {
  if (tier == Tier::kPlain) return run(std::integral_constant<Tier, Tier::kPlain>{});
  return run(std::integral_constant<Tier, Tier::kGeneral>{});
}

template <class Run>
Status with_flag(bool flag, Run run) {
  return flag ? run(std::true_type{}) : run(std::false_type{});
}

template <bool kDkAndDvTogether, bool kCanSumDq, class Run>
Status with_gradients(Gradients gradients, Run run) {
  if constexpr (kCanSumDq) {
    constexpr Gradients kSummed = kDkAndDvTogether ? Gradients::kAll : Gradients::kQueryAndKey;
    if (gradients == kSummed) return run(std::integral_constant<Gradients, kSummed>{});
  }
  if (gradients == Gradients::kDeltas) return run(std::integral_constant<Gradients, Gradients::kDeltas>{});
  if (gradients == Gradients::kQuery) return run(std::integral_constant<Gradients, Gradients::kQuery>{});
  if constexpr (kDkAndDvTogether) {
    return run(std::integral_constant<Gradients, Gradients::kKeyAndValue>{});
  } else {
    if (gradients == Gradients::kKey) return run(std::integral_constant<Gradients, Gradients::kKey>{});
    return run(std::integral_constant<Gradients, Gradients::kValue>{});
  }
}

struct Registration {
  Registration(const KernelId& kernel, ForwardLauncher launcher);
  Registration(const KernelId& kernel, BackwardLauncher launcher);
  Registration(const KernelId& kernel, EightBitLauncher launcher);
  Registration(const KernelId& kernel, DecodeLauncher launcher);
  Registration(const KernelId& kernel, ShortLaunchers launchers);
};

// The error for a kernel that was not built gives the command that builds it.
Status find_launcher(const KernelId& kernel, ForwardLauncher& launcher);
Status find_launcher(const KernelId& kernel, BackwardLauncher& launcher);
Status find_launcher(const KernelId& kernel, EightBitLauncher& launcher);
Status find_launcher(const KernelId& kernel, DecodeLauncher& launcher);
Status find_launcher(const KernelId& kernel, ShortLaunchers& launchers);

}  // namespace flash_ext::attention
