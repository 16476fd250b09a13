// The host side of the mma.sync forward kernel.
#pragma once

#include "attention/mma/forward.cuh"
#include "attention/registry.h"

namespace flash_ext::attention::mma {

template <Family kKernelFamily, DType kElementType, int kQkWidth, int kVWidth>
struct ForwardConfig {
  using Arch = ArchOf<kKernelFamily>;
  static constexpr Family kFamily = kKernelFamily;
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  static constexpr Tiles kTiles = forward_tiles(kFamily, kDims);
};

template <class Config>
Status launch_forward(const ForwardParams& params, const LaunchPlan& plan, cudaStream_t stream) {
  const LaunchShape shape{dim3(plan.ctas), Config::kTiles.threads(), sizeof(ForwardShared<Config>)};
  return launch<forward_kernel<Config>>(shape, stream, params, plan.order);
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Registration register_forward() {
  constexpr HeadDims kDims{kQkWidth, kVWidth};
  constexpr Family kOwner =
      kernel_owner(kFamily, forward_tiles(kFamily, kDims), forward_tiles(Family::kSm86, kDims));
  return {{kFamily, kType, kDims}, &launch_forward<ForwardConfig<kOwner, kType, kQkWidth, kVWidth>>};
}

}  // namespace flash_ext::attention::mma
