// The host side of the Hopper forward kernel.
#pragma once

#include "attention/passes/passes.h"
#include "attention/registry.h"
#include "attention/sm90/forward.cuh"

namespace flash_ext::attention::sm90 {

template <DType kElementType, int kQkWidth, int kVWidth>
struct ForwardConfig {
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  static constexpr Tiles kTiles = forward_tiles(kDims);
};

template <class Config>
Status launch_forward(const ForwardParams& params, const LaunchPlan& plan, cudaStream_t stream) {
  using Shared = ForwardShared<Config>;
  const Problem& problem = params.problem;
  const Extents queries{problem.batch, problem.heads_q, problem.seqlen_q(), problem.dims.qk};
  const Extents keys{problem.batch, problem.heads_kv, problem.seqlen_k(), problem.dims.qk};
  const Extents values{problem.batch, problem.heads_kv, problem.seqlen_k(), problem.dims.v};

  ForwardArgs args;
  FLASH_EXT_RETURN_IF_ERROR(describe(args.q, params.q, queries, box_of<typename Shared::QTile>()));
  FLASH_EXT_RETURN_IF_ERROR(describe(args.k, params.k, keys, box_of<typename Shared::KTile>()));
  FLASH_EXT_RETURN_IF_ERROR(describe(args.v, params.v, values, box_of<typename Shared::VTile>()));
  args.params = params;
  args.order = plan.order;

  if (plan.order.draws_tickets)
    FLASH_EXT_RETURN_IF_ERROR(reset_ticket_counter(params.ticket_counter, stream));
  const LaunchShape shape{dim3(plan.ctas), threads_for(Config::kTiles.consumers), sizeof(Shared)};
  return launch<forward_kernel<Config>>(shape, stream, args);
}

template <DType kType, int kQkWidth, int kVWidth>
Registration register_forward() {
  return {{Family::kSm90, kType, {kQkWidth, kVWidth}},
          &launch_forward<ForwardConfig<kType, kQkWidth, kVWidth>>};
}

}  // namespace flash_ext::attention::sm90
