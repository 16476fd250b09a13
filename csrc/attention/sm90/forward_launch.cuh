// The host side of the Hopper forward kernel.
#pragma once

#include "attention/registry.h"
#include "attention/sm90/forward.cuh"

namespace flash_ext::attention::sm90 {

template <DType kElementType, int kQkWidth, int kVWidth, Tier kKernelTier, bool kIsFlexible = false,
          bool kHasCap = false>
struct ForwardConfig {
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims = HeadDims{kQkWidth, kVWidth}.of_slice();
  static constexpr Tier kTier = kKernelTier;
  static constexpr bool kFlexible = kIsFlexible;
  static constexpr bool kCaps = kHasCap;  // in the plain tier
  static constexpr Tiles kTiles = forward_tiles({kQkWidth, kVWidth}, kTier);
};

template <class Config>
struct WithLowBlocks : Config {
  static constexpr Tiles kTiles = low_forward_tiles(Config::kDims);
};

template <class Config>
struct WithThinBlocks : Config {
  static constexpr Tiles kTiles = thin_forward_tiles(Config::kDims);
};

template <class Config>
struct WithThinLatentBlocks : Config {
  static constexpr Tiles kTiles = kThinLatentTiles;
};

// Of the keys or the values.
template <class Tile>
Status describe_streamed(CUtensorMap& map, const HalfTensor& tensor, int width, const ForwardParams& params,
                         int rows_of_cache = kPieceRows) {
  const Problem& problem = params.problem;
  if (problem.source == KeySource::kTensors)
    return describe(map, tensor, problem, problem.seqlen_k(), problem.heads_kv, width, box_of<Tile>());
  const Pages& pages = params.cache.pages;
  return describe_cache(map, tensor, pages.count, pages.page_size(), problem.heads_kv, width,
                        {rows_of_cache, Tile::kPanelWidth});
}

template <class Config>
Status describe_operands(ForwardArgs& args, const ForwardParams& params) {
  using Shared = ForwardShared<Config>;
  const Problem& problem = params.problem;
  FLASH_EXT_RETURN_IF_ERROR(describe(args.q, params.q, problem, problem.seqlen_q(), problem.heads_q,
                                     problem.dims.qk,
                                     box_of<typename Shared::QTile>(args.schedule.pair_shift)));
  FLASH_EXT_RETURN_IF_ERROR(
      describe_streamed<typename Shared::KTile>(args.k, params.k, problem.dims.qk, params));
  FLASH_EXT_RETURN_IF_ERROR(
      Shared::kValuesInKeys
          ? describe_streamed<typename Shared::KTile>(args.v, params.k, problem.dims.qk, params,
                                                      Config::kTiles.cols)
          : describe_streamed<typename Shared::VTile>(args.v, params.v, problem.dims.v, params));
  return {};
}

template <class Config>
Status launch_output(const ForwardParams& params, const Schedule& schedule, int ctas, cudaStream_t stream) {
  using Shared = ForwardShared<Config>;
  const Problem& problem = params.problem;
  const int shift = schedule.pair_shift;
  const PairedAxis queries{row_axis(problem, problem.seqlen_q()), shift > 0};
  const RowAxis keys = row_axis(problem, problem.seqlen_k());
  ForwardArgs args{{}, {}, {}, {}, queries, keys, params.with_pages(), schedule};
  args.pads_heads = problem.group_size() % (1 << shift) != 0;
  args.eviction = schedule.reads_keys_once ? Eviction::EVICT_FIRST : Eviction::EVICT_NORMAL;
  const bool waits_for_tables = schedule.places != nullptr || schedule.ranges != nullptr || problem.has_mask;
  args.prefetches_keys =
      waits_for_tables && schedule.reads_keys_once && !problem.packed && !problem.dims.is_wide();
  if constexpr (!Config::kTiles.eight_bits)
    FLASH_EXT_RETURN_IF_ERROR(describe_operands<Config>(args, params));
  if constexpr (Shared::kStages) {
    FLASH_EXT_RETURN_IF_ERROR(decltype(Shared::staging)::describe(
        args.out, params.out, problem, problem.seqlen_q(), problem.heads_q, problem.dims.v, shift));
  }
  return launch<forward_kernel<Config>>(ForwardRoles<Config>::template shape<Shared>(ctas), stream, args);
}

template <DType kType, int kQkWidth, int kVWidth>
Status launch_forward(const ForwardParams& params, const Schedule& schedule, int ctas, cudaStream_t stream) {
  if constexpr (can_cap_in_plain_tier({kQkWidth, kVWidth})) {
    using Capped = ForwardConfig<kType, kQkWidth, kVWidth, Tier::kPlain, false, true>;
    if (params.problem.only_softcap && !schedule.flexible)
      return launch_output<Capped>(params, schedule, ctas, stream);
  }
  const int rows = schedule.block_rows << schedule.pair_shift;
  return with_tier(params.problem.tier, [&](auto tier) {
    using Ordinary = ForwardConfig<kType, kQkWidth, kVWidth, decltype(tier)::value>;
    using Flexible = ForwardConfig<kType, kQkWidth, kVWidth, decltype(tier)::value, true>;
    if constexpr (has_thin_blocks({kQkWidth, kVWidth}, decltype(tier)::value)) {
      if (!schedule.flexible && rows == kThinRows)
        return launch_output<WithThinBlocks<Ordinary>>(params, schedule, ctas, stream);
    }
    if constexpr (has_low_blocks({kQkWidth, kVWidth})) {
      if (rows == WithLowBlocks<Ordinary>::kTiles.rows()) {
        return schedule.flexible ? launch_output<WithLowBlocks<Flexible>>(params, schedule, ctas, stream)
                                 : launch_output<WithLowBlocks<Ordinary>>(params, schedule, ctas, stream);
      }
    }
    if constexpr (kQkWidth == 2 * kNarrowDims.qk) {
      using Narrow = ForwardConfig<kType, kNarrowDims.qk, kNarrowDims.v, decltype(tier)::value>;
      if (params.problem.dims.fits_in(kNarrowDims) && !schedule.flexible)
        return launch_output<Narrow>(params, schedule, ctas, stream);
    }
    if constexpr (!HeadDims{kQkWidth, kVWidth}.is_wide()) {
      if (!schedule.flexible) return launch_output<Ordinary>(params, schedule, ctas, stream);
    }
    if constexpr (HeadDims{kQkWidth, kVWidth}.is_latent() && Flexible::kTier == Tier::kPlain) {
      if (rows == kThinLatentTiles.rows())
        return launch_output<WithThinLatentBlocks<Flexible>>(params, schedule, ctas, stream);
    }
    return launch_output<Flexible>(params, schedule, ctas, stream);
  });
}

template <DType kType, int kQkWidth, int kVWidth>
Registration register_forward() {
  return {{Family::kSm90, kType, {kQkWidth, kVWidth}}, &launch_forward<kType, kQkWidth, kVWidth>};
}

}  // namespace flash_ext::attention::sm90
