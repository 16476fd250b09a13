// The 16-bit element types, two to a 32-bit word.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "common/dtype.h"
#include "common/macros.h"

namespace flash_ext {

// `first` goes to the lower address. Rounds to nearest even.
template <DType kType>
FLASH_EXT_DEVICE uint32_t pack_pair(float first, float second) {
  static_assert(size_of(kType) == 2);
  if constexpr (kType == DType::kFloat16) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <DType kType>
FLASH_EXT_DEVICE float2 unpack_pair(uint32_t word) {
  static_assert(size_of(kType) == 2);
  if constexpr (kType == DType::kFloat16) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }
}

}  // namespace flash_ext
