// The host side of the mma.sync backward kernels.
#pragma once

#include "attention/mma/backward.cuh"
#include "attention/mma/team_backward.cuh"
#include "attention/registry.h"

namespace flash_ext::attention::mma {

template <Family kKernelFamily, DType kElementType, int kQkWidth, int kVWidth, Tier kKernelTier,
          Gradients kMade>
struct BackwardConfig {
  using Arch = ArchOf<kKernelFamily>;
  static constexpr Family kFamily = kKernelFamily;
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims = HeadDims{kQkWidth, kVWidth}.of_slice();
  static constexpr Tier kTier = kKernelTier;
  static constexpr Gradients kGradients = kMade;
  static constexpr Tiles kTiles = backward_tiles(kFamily, {kQkWidth, kVWidth}, kTier, kGradients);
};

template <class Config>
Status launch_gradients(const BackwardParams& params, const BackwardLaunchPlan& plan,
                        const BackwardTensors& tensors, cudaStream_t stream) {
  constexpr bool kHoldsQueries = holds_queries(Config::kGradients);
  const Side queries{params.q, params.dout}, keys{params.k, params.v};
  const BackwardArgs args{kHoldsQueries ? queries : keys, kHoldsQueries ? keys : queries, params,
                          plan.schedule_in(params.workspace), tensors};
  if constexpr (works_in_teams(Config::kDims, Config::kGradients)) {
    const LaunchShape shape{dim3(plan.ctas), dim3(Config::kTiles.threads(), kTeams),
                            sizeof(TeamShared<Config>)};
    return launch<team_backward_kernel<Config>>(shape, stream, args);
  } else {
    return launch<backward_kernel<Config>>(launch_shape<Config, BackwardShared<Config>>(plan.ctas), stream,
                                           args);
  }
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Status launch_backward(const BackwardParams& params, const BackwardLaunchPlan& plan,
                       const BackwardTensors& tensors, cudaStream_t stream) {
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  return with_tier(tier_of(params.problem), [&](auto tier) {
    static constexpr Tier kTier = kDims.is_wide() ? Tier::kGeneral : decltype(tier)::value;
    const auto launch_for = [&](auto made) {
      constexpr Gradients kMade = decltype(made)::value;
      constexpr Family kOwner = kernel_owner(kFamily, backward_tiles(kFamily, kDims, kTier, kMade),
                                             backward_tiles(Family::kSm86, kDims, kTier, kMade));
      return launch_gradients<BackwardConfig<kOwner, kType, kQkWidth, kVWidth, kTier, kMade>>(
          params, plan, tensors, stream);
    };
    if constexpr (can_sum_dq(kFamily, kDims, kTier)) {
      if (plan.gradients == Gradients::kAll)
        return launch_for(std::integral_constant<Gradients, Gradients::kAll>{});
    }
    return with_gradients<makes_dk_and_dv_together(kFamily, kDims), false>(plan.gradients, launch_for);
  });
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Registration register_backward() {
  return {{kFamily, kType, {kQkWidth, kVWidth}}, &launch_backward<kFamily, kType, kQkWidth, kVWidth>};
}

}  // namespace flash_ext::attention::mma
