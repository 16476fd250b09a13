// The host side of the kernels for short sequences.
#pragma once

#include "attention/mma/short_backward.cuh"
#include "attention/mma/short_forward.cuh"
#include "attention/plan/short_tiles.h"
#include "attention/registry.h"

namespace flash_ext::attention::mma {

// The kernels have every option, so they count as the general tier.
template <DType kElementType, int kLength, int kKernelWidth, bool kBackward, Tier = Tier::kGeneral>
struct ShortConfig {
  using Arch = Ampere;
  static constexpr Family kFamily = Family::kSm86;
  static constexpr DType kType = kElementType;
  static constexpr int kWidth = kKernelWidth;
  static constexpr Tiles kTiles = short_tiles(kLength, kWidth, kBackward);
};

// Calls `run` with the plan's config.
template <DType kType, int kWidest, bool kBackward, class Run>
Status with_short_config(const ShortPlan& plan, Run run) {
  const auto with_width = [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    if (plan.length == 16) return run(ShortConfig<kType, 16, kWidth, kBackward>{});
    if (plan.length == 32) return run(ShortConfig<kType, 32, kWidth, kBackward>{});
    return run(ShortConfig<kType, ShortPlan::kLongest, kWidth, kBackward>{});
  };
  if constexpr (kWidest == 2 * ShortPlan::kNarrowest) {
    if (plan.width == ShortPlan::kNarrowest) return with_width(cute::Int<ShortPlan::kNarrowest>{});
  }
  return with_width(cute::Int<kWidest>{});
}

template <DType kType, int kWidth>
Status launch_short_forward(const ForwardParams& params, const ShortPlan& plan, cudaStream_t stream) {
  return with_short_config<kType, kWidth, false>(plan, [&](auto config) {
    using Config = decltype(config);
    const LaunchShape shape{dim3(plan.ctas), Config::kTiles.threads(), sizeof(ShortForwardShared<Config>)};
    return launch<short_forward_kernel<Config>>(shape, stream, params,
                                                plan.list_in(params.workspace).entries);
  });
}

template <DType kType, int kWidth>
Status launch_short_backward(const BackwardParams& params, const ShortPlan& plan, float* sink_shares,
                             cudaStream_t stream) {
  return with_short_config<kType, kWidth, true>(plan, [&](auto config) {
    using Config = decltype(config);
    const LaunchShape shape{dim3(plan.ctas), Config::kTiles.threads(),
                            ShortBackwardShared<Config>::bytes(plan.sums_bias)};
    return launch<short_backward_kernel<Config>>(
        shape, stream, params, plan.list_in(params.workspace).entries, plan.sums_bias, sink_shares);
  });
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Registration register_short() {
  static_assert(kQkWidth == kVWidth);
  return {{kFamily, kType, {kQkWidth, kVWidth}},
          ShortLaunchers{&launch_short_forward<kType, kQkWidth>, &launch_short_backward<kType, kQkWidth>}};
}

}  // namespace flash_ext::attention::mma
