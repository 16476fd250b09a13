// The host side of the decoding kernel.
#pragma once

#include "attention/mma/decode.cuh"
#include "attention/registry.h"

namespace flash_ext::attention::mma {

template <Family kKernelFamily, DType kElementType, int kQkWidth, int kVWidth, bool kCacheIsInt4,
          int kQueries>
struct DecodeConfig {
  using Arch = ArchOf<kKernelFamily>;
  static constexpr Family kFamily = kKernelFamily;
  static constexpr DType kType = kElementType;
  static constexpr HeadDims kDims{kQkWidth, kVWidth};
  static constexpr bool kInt4 = kCacheIsInt4;
  static constexpr DecodeTiles kTiles = decode_tiles(kFamily, kDims, kInt4, kQueries > 8);
};

template <class Config>
Status launch_decoding(const DecodeParams& params, const DecodePlan& plan, cudaStream_t stream) {
  using Shared = DecodeShared<Config>;
  static_assert(Shared::bytes(DecodeTiles::kWarps) * Config::kTiles.ctas_per_sm <=
                shared_memory_limit(Config::kFamily));
  const LaunchShape shape{dim3(plan.ctas), dim3(32 * plan.warps), Shared::bytes(plan.warps)};
  return launch<decode_kernel<Config>>(shape, stream, params);
}

template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Status launch_decode(const DecodeParams& params, const DecodePlan& plan, cudaStream_t stream) {
  return with_flag(params.problem.int4_cache, [&](auto int4) {
    return with_flag(plan.tiles.queries > 8, [&](auto many_rows) {
      constexpr int kQueries =
          decode_tiles(kFamily, {kQkWidth, kVWidth}, false, decltype(many_rows)::value).queries;
      // Wide heads in 16 bits would not fit the registers, and are left to the tile kernel.
      constexpr bool kInt4 = decltype(int4)::value || HeadDims{kQkWidth, kVWidth}.is_wide();
      using Config = DecodeConfig<kFamily, kType, kQkWidth, kVWidth, kInt4, kQueries>;
      return launch_decoding<Config>(params, plan, stream);
    });
  });
}

// sm_80 shares the kernels of sm_86.
template <Family kFamily, DType kType, int kQkWidth, int kVWidth>
Registration register_decode() {
  constexpr Family kOwner = kFamily == Family::kSm80 ? Family::kSm86 : kFamily;
  return {{kFamily, kType, {kQkWidth, kVWidth}}, &launch_decode<kOwner, kType, kQkWidth, kVWidth>};
}

}  // namespace flash_ext::attention::mma
