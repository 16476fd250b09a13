// The host side of the Hopper backward kernels.
#pragma once

#include "attention/registry.h"
#include "attention/sm90/backward.cuh"
#include "attention/sm90/stored_backward.cuh"

namespace flash_ext::attention::sm90 {

template <DType kElementType, int kQkWidth, int kVWidth, Tier kKernelTier, Gradients kMade>
struct BackwardConfig {
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims = HeadDims{kQkWidth, kVWidth}.of_slice();
  static constexpr Tier kTier = kKernelTier;
  static constexpr Gradients kGradients = kMade;
  static constexpr Tiles kTiles = backward_tiles({kQkWidth, kVWidth}, kTier, kGradients);
};

template <class Config>
struct WithThinBackward : Config {
  static constexpr Tiles kTiles = thin_backward_tiles(Config::kDims, Config::kGradients);
};

inline Status describe_side(SideMaps& maps, const BackwardParams& params, bool queries, Box qk_box,
                            Box v_box) {
  const Problem& problem = params.problem;
  const int heads = queries ? problem.heads_q : problem.heads_kv;
  const int rows = queries ? problem.seqlen_q() : problem.seqlen_k();
  maps.axis = row_axis(problem, rows);
  FLASH_EXT_RETURN_IF_ERROR(
      describe(maps.qk, queries ? params.q : params.k, problem, rows, heads, problem.dims.qk, qk_box));
  return describe(maps.v, queries ? params.dout : params.v, problem, rows, heads, problem.dims.v, v_box);
}

template <class Config>
Status launch_gradients(const BackwardParams& params, const BackwardLaunchPlan& plan,
                        const BackwardTensors& tensors, cudaStream_t stream) {
  using Shared = BackwardShared<Config>;
  constexpr bool kHoldsQueries = Shared::kHoldsQueries;
  constexpr int kCols = Config::kTiles.cols;
  const Problem& problem = params.problem;

  BackwardArgs args{{}, {}, {}, {}, {}, params, plan.schedule_in(params.workspace), tensors, plan.chunk};
  FLASH_EXT_RETURN_IF_ERROR(describe_side(args.held, params, kHoldsQueries, box_of<typename Shared::HeldQk>(),
                                          box_of<typename Shared::HeldV>()));
  FLASH_EXT_RETURN_IF_ERROR(describe_side(args.streamed, params, !kHoldsQueries,
                                          box_of<typename Shared::StreamedQk>(),
                                          box_of<typename Shared::StreamedV>()));
  FLASH_EXT_RETURN_IF_ERROR(
      describe_terms(args.terms, tensors.terms, problem, kHoldsQueries ? kWarpgroupRows : kCols));
  if constexpr (Shared::kStages) {
    const auto describe_result = [&](CUtensorMap& map, const GradientTensor& tensor) {
      return decltype(Shared::staging)::describe(
          map, tensor.rounded, problem, kHoldsQueries ? problem.seqlen_q() : problem.seqlen_k(),
          kHoldsQueries ? problem.heads_q : problem.heads_kv, tensor.width);
    };
    FLASH_EXT_RETURN_IF_ERROR(describe_result(args.qk_gradient, kHoldsQueries ? tensors.dq : tensors.dk));
    if (Shared::kMakesDv) FLASH_EXT_RETURN_IF_ERROR(describe_result(args.v_gradient, tensors.dv));
  }
  return launch<backward_kernel<Config>>(BackwardRoles<Config>::template shape<Shared>(plan.ctas), stream,
                                         args);
}

template <DType kType, int kWidth>
Status launch_from_scores(const BackwardParams& params, const BackwardLaunchPlan& plan,
                          const BackwardTensors& tensors, cudaStream_t stream) {
  using Shared = StoredShared<kType>;
  const Problem& problem = params.problem;
  const float dv_factor = problem.tier == Tier::kPlain ? 1.f : params.options.dropout.scale;
  StoredArgs args{{},
                  {tensors.dv, tensors.dk},
                  {dv_factor, params.gradient_scale},
                  problem,
                  plan.schedule_in(params.workspace),
                  plan.chunk,
                  tensors.stored};
  constexpr Box kBox = box_of<typename Shared::Streamed>();
  FLASH_EXT_RETURN_IF_ERROR(describe_side(args.queries, params, true, kBox, kBox));
  return launch<stored_backward_kernel<kType, kWidth>>(StoredRoles<kType>::template shape<Shared>(plan.ctas),
                                                       stream, args);
}

template <DType kType, int kQkWidth, int kVWidth>
Status launch_backward(const BackwardParams& params, const BackwardLaunchPlan& plan,
                       const BackwardTensors& tensors, cudaStream_t stream) {
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  return with_tier(params.problem.tier, [&](auto tier) {
    static constexpr Tier kTier = decltype(tier)::value;
    if constexpr (can_store_scores(kDims)) {
      using Storing = BackwardConfig<kType, kQkWidth, kVWidth, kTier, Gradients::kQueryAndScores>;
      if (plan.gradients == Storing::kGradients)
        return launch_gradients<Storing>(params, plan, tensors, stream);
      if (plan.gradients == Gradients::kKeyAndValueFromScores)
        return launch_from_scores<kType, kQkWidth>(params, plan, tensors, stream);
    }
    return with_gradients<makes_dk_and_dv_together(kDims), can_sum_dq(kDims, kTier)>(
        plan.gradients, [&](auto made) {
          constexpr Gradients kMade = decltype(made)::value;
          using Config = BackwardConfig<kType, kQkWidth, kVWidth, kTier, kMade>;
          if constexpr (has_thin_blocks(kDims, kTier) && kMade != Gradients::kDeltas && !sums_dq(kMade)) {
            if (plan.schedule.block_rows == kThinRows)
              return launch_gradients<WithThinBackward<Config>>(params, plan, tensors, stream);
          }
          if constexpr (kQkWidth == 2 * kNarrowDims.qk && kMade != Gradients::kDeltas) {
            using Narrow = BackwardConfig<kType, kNarrowDims.qk, kNarrowDims.v, kTier, kMade>;
            if (params.problem.dims.fits_in(kNarrowDims))
              return launch_gradients<Narrow>(params, plan, tensors, stream);
          }
          return launch_gradients<Config>(params, plan, tensors, stream);
        });
  });
}

template <DType kType, int kQkWidth, int kVWidth>
Registration register_backward() {
  return {{Family::kSm90, kType, {kQkWidth, kVWidth}}, &launch_backward<kType, kQkWidth, kVWidth>};
}

}  // namespace flash_ext::attention::sm90
