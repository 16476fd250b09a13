// The host side of the mma.sync forward kernel.
#pragma once

#include "attention/mma/forward.cuh"
#include "attention/registry.h"

namespace flash_ext::attention::mma {

template <Family kKernelFamily, DType kElementType, int kQkWidth, int kVWidth, Tier kKernelTier,
          bool kIsFlexible = false>
struct ForwardConfig {
  using Arch = ArchOf<kKernelFamily>;
  static constexpr Family kFamily = kKernelFamily;
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims = HeadDims{kQkWidth, kVWidth}.of_slice();
  static constexpr Tier kTier = kKernelTier;
  static constexpr bool kFlexible = kIsFlexible;
  static constexpr Tiles kTiles = forward_tiles(kFamily, {kQkWidth, kVWidth}, kTier);
};

template <class Config>
Status launch_output(const ForwardParams& params, const Schedule& schedule, int ctas, cudaStream_t stream) {
  const LaunchShape shape = launch_shape<Config, ForwardShared<Config>>(ctas);
  return launch<forward_kernel<Config>>(shape, stream, Config::kFlexible ? params.with_pages() : params,
                                        schedule);
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Status launch_forward(const ForwardParams& params, const Schedule& schedule, int ctas, cudaStream_t stream) {
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  const auto launch_as = [&](auto tier, auto flexible) {
    constexpr Tier kTier = decltype(tier)::value;
    constexpr Family kOwner = kernel_owner(kFamily, forward_tiles(kFamily, kDims, kTier),
                                           forward_tiles(Family::kSm86, kDims, kTier));
    using Config = ForwardConfig<kOwner, kType, kQkWidth, kVWidth, kTier, decltype(flexible)::value>;
    return launch_output<Config>(params, schedule, ctas, stream);
  };
  if constexpr (!kDims.is_wide()) {
    if (!schedule.flexible)
      return with_tier(tier_of(params.problem),
                       [&](auto tier) { return launch_as(tier, std::false_type{}); });
  }
  return launch_as(std::integral_constant<Tier, kFlexibleTier>{}, std::true_type{});
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Registration register_forward() {
  return {{kFamily, kType, {kQkWidth, kVWidth}}, &launch_forward<kFamily, kType, kQkWidth, kVWidth>};
}

}  // namespace flash_ext::attention::mma
