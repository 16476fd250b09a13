// The host side of forward in 8 bits: two passes, and the usual kernel on their codes.
#pragma once

#include "attention/sm90/eight_bit_coding.cuh"
#include "attention/sm90/eight_bit_statistics.cuh"
#include "attention/sm90/forward_launch.cuh"

namespace flash_ext::attention::sm90 {

template <DType kType>
struct EightBitConfig : ForwardConfig<kType, kEightBitDims.qk, kEightBitDims.v, Tier::kPlain> {
  static constexpr Tiles kTiles = kEightBitTiles;
  static_assert(kTiles.rows() == coding::kRows && kTiles.cols == kCodeKeys);
};

template <DType kType>
Status launch_in_eight_bits(const ForwardParams& params, const Schedule& schedule, const Schedule& key_blocks,
                            int ctas, cudaStream_t stream) {
  FLASH_EXT_RETURN_IF_ERROR(coding::make_statistics<kType>(params, schedule, stream));
  FLASH_EXT_RETURN_IF_ERROR(coding::make_codes<kType>(params, schedule, key_blocks, stream));
  return launch_output<EightBitConfig<kType>>(params, schedule, ctas, stream);
}

template <DType kType, int kQkWidth, int kVWidth>
Registration register_eight_bit() {
  static_assert(HeadDims{kQkWidth, kVWidth} == kEightBitDims);
  return {{Family::kSm90, kType, kEightBitDims}, &launch_in_eight_bits<kType>};
}

}  // namespace flash_ext::attention::sm90
