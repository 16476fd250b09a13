// The host side of the mma.sync backward kernels.
#pragma once

#include "attention/mma/backward.cuh"
#include "attention/passes/backward_sequence.h"
#include "attention/registry.h"

namespace flash_ext::attention::mma {

template <Family kKernelFamily, DType kElementType, int kQkWidth, int kVWidth, Gradients kMade>
struct BackwardConfig {
  using Arch = ArchOf<kKernelFamily>;
  static constexpr Family kFamily = kKernelFamily;
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  static constexpr Gradients kGradients = kMade;
  static constexpr Tiles kTiles = backward_tiles(kFamily, kDims, kGradients);
};

template <class Config>
Status launch_gradients(const BackwardParams& params, const BackwardPlan& plan, int index,
                        cudaStream_t stream) {
  using Shared = BackwardShared<Config>;
  constexpr bool kHoldsQueries = Shared::kHoldsQueries;
  const Problem& problem = params.problem;
  const Side queries{params.q, params.dout};
  const Side keys{params.k, params.v};
  const BackwardArgs args{kHoldsQueries ? queries : keys,
                          kHoldsQueries ? keys : queries,
                          {kHoldsQueries ? params.dq : params.dk, params.dv},
                          plan.workspace.dk_partials(params),
                          plan.workspace.dv_partials(params),
                          plan.workspace.terms(params),
                          kHoldsQueries ? problem.band : problem.band.transposed(),
                          problem.dims,
                          plan.launches[index].order,
                          params.scale,
                          problem.batch,
                          problem.group_size()};
  const LaunchShape shape{dim3(plan.launches[index].ctas), Config::kTiles.threads(), sizeof(Shared)};
  return launch<backward_kernel<Config>>(shape, stream, args);
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Status launch_backward(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  constexpr bool kTogether = makes_dk_and_dv_together(kFamily, kDims);
  return run_backward<kTogether>(params, plan, stream, [&](auto gradients, int index) {
    constexpr Gradients kMade = decltype(gradients)::value;
    constexpr Family kOwner = kernel_owner(kFamily, backward_tiles(kFamily, kDims, kMade),
                                           backward_tiles(Family::kSm86, kDims, kMade));
    using Config = BackwardConfig<kOwner, kType, kQkWidth, kVWidth, kMade>;
    return launch_gradients<Config>(params, plan, index, stream);
  });
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Registration register_backward() {
  return {{kFamily, kType, {kQkWidth, kVWidth}}, &launch_backward<kFamily, kType, kQkWidth, kVWidth>};
}

}  // namespace flash_ext::attention::mma
