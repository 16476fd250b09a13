// The host side of the Hopper forward kernel.
#pragma once

#include "attention/registry.h"
#include "attention/sm90/forward.cuh"

namespace flash_ext::attention::sm90 {

template <DType kElementType, int kQkWidth, int kVWidth, Tier kKernelTier>
struct ForwardConfig {
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  static constexpr Tier kTier = kKernelTier;
  static constexpr Tiles kTiles = forward_tiles(kDims, kTier);
};

template <class Config>
Status launch_output(const ForwardParams& params, const LaunchPlan& plan, cudaStream_t stream) {
  using Shared = ForwardShared<Config>;
  const Problem& problem = params.problem;
  const RowAxis queries = row_axis(problem, problem.seqlen_q()), keys = row_axis(problem, problem.seqlen_k());
  ForwardArgs args{{}, {}, {}, {}, queries, keys, params, plan.schedule_in(params.workspace)};
  FLASH_EXT_RETURN_IF_ERROR(describe(args.q, params.q, problem, problem.seqlen_q(), problem.heads_q,
                                     problem.dims.qk, box_of<typename Shared::QTile>()));
  FLASH_EXT_RETURN_IF_ERROR(describe(args.k, params.k, problem, problem.seqlen_k(), problem.heads_kv,
                                     problem.dims.qk, box_of<typename Shared::KTile>()));
  FLASH_EXT_RETURN_IF_ERROR(describe(args.v, params.v, problem, problem.seqlen_k(), problem.heads_kv,
                                     problem.dims.v, box_of<typename Shared::VTile>()));
  if constexpr (Shared::kStages) {
    FLASH_EXT_RETURN_IF_ERROR(decltype(Shared::staging)::describe(
        args.out, params.out, problem, problem.seqlen_q(), problem.heads_q, problem.dims.v));
  }
  return launch<forward_kernel<Config>>({dim3(plan.ctas), ForwardRoles<Config>::kThreads, sizeof(Shared)},
                                        stream, args);
}

template <DType kType, int kQkWidth, int kVWidth>
Status launch_forward(const ForwardParams& params, const LaunchPlan& plan, cudaStream_t stream) {
  return with_tier(params.problem.tier, [&](auto tier) {
    return launch_output<ForwardConfig<kType, kQkWidth, kVWidth, decltype(tier)::value>>(params, plan,
                                                                                         stream);
  });
}

template <DType kType, int kQkWidth, int kVWidth>
Registration register_forward() {
  return {{Family::kSm90, kType, {kQkWidth, kVWidth}}, &launch_forward<kType, kQkWidth, kVWidth>};
}

}  // namespace flash_ext::attention::sm90
