// The host side of the Hopper backward kernels.
#pragma once

#include "attention/passes/backward_sequence.h"
#include "attention/registry.h"
#include "attention/sm90/backward.cuh"

namespace flash_ext::attention::sm90 {

template <DType kElementType, int kQkWidth, int kVWidth, Gradients kMade>
struct BackwardConfig {
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  static constexpr Gradients kGradients = kMade;
  static constexpr Tiles kTiles = backward_tiles(kDims, kGradients);
};

// One side of the score matrix: Q with dO, or K with V.
struct Side {
  HalfTensor qk, v;
  int heads;
  int rows;
};

template <class Config>
Status describe(SideMaps& maps, const Side& side, const Problem& problem, int tile_rows) {
  FLASH_EXT_RETURN_IF_ERROR(describe(maps.qk, side.qk,
                                     {problem.batch, side.heads, side.rows, problem.dims.qk},
                                     {tile_rows, panel_width(Config::kDims.qk)}));
  return describe(maps.v, side.v, {problem.batch, side.heads, side.rows, problem.dims.v},
                  {tile_rows, panel_width(Config::kDims.v)});
}

template <class Config>
Status launch_gradients(const BackwardParams& params, const BackwardPlan& plan, int index,
                        cudaStream_t stream) {
  using Shared = BackwardShared<Config>;
  constexpr bool kHoldsQueries = Shared::kHoldsQueries;
  constexpr int kCols = Config::kTiles.cols;
  const Problem& problem = params.problem;
  const Side queries{params.q, params.dout, problem.heads_q, problem.seqlen_q()};
  const Side keys{params.k, params.v, problem.heads_kv, problem.seqlen_k()};

  BackwardArgs args;
  FLASH_EXT_RETURN_IF_ERROR(
      describe<Config>(args.held, kHoldsQueries ? queries : keys, problem, kWarpgroupRows));
  FLASH_EXT_RETURN_IF_ERROR(describe<Config>(args.streamed, kHoldsQueries ? keys : queries, problem, kCols));
  FLASH_EXT_RETURN_IF_ERROR(describe(args.terms, plan.workspace.terms(params),
                                     {problem.batch, problem.heads_q, kRowTermCount, problem.seqlen_q()},
                                     {kRowTermCount, kHoldsQueries ? kWarpgroupRows : kCols}));
  args.qk_gradient = {kHoldsQueries ? params.dq : params.dk, plan.workspace.dk_partials(params),
                      problem.dims.qk};
  args.v_gradient = {params.dv, plan.workspace.dv_partials(params), problem.dims.v};
  args.band = kHoldsQueries ? problem.band : problem.band.transposed();
  args.order = plan.launches[index].order;
  args.ticket_counter = plan.workspace.ticket_counters(params) + index;
  args.scale = params.scale;
  args.batch = problem.batch;
  args.group_size = problem.group_size();

  const LaunchShape shape{dim3(plan.launches[index].ctas), threads_for(Config::kTiles.consumers),
                          sizeof(Shared)};
  return launch<backward_kernel<Config>>(shape, stream, args);
}

template <DType kType, int kQkWidth, int kVWidth>
Status launch_backward(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  constexpr bool kTogether = makes_dk_and_dv_together({kQkWidth, kVWidth});
  return run_backward<kTogether>(params, plan, stream, [&](auto gradients, int index) {
    using Config = BackwardConfig<kType, kQkWidth, kVWidth, decltype(gradients)::value>;
    return launch_gradients<Config>(params, plan, index, stream);
  });
}

template <DType kType, int kQkWidth, int kVWidth>
Registration register_backward() {
  return {{Family::kSm90, kType, {kQkWidth, kVWidth}}, &launch_backward<kType, kQkWidth, kVWidth>};
}

}  // namespace flash_ext::attention::sm90
