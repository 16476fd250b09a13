// Single elements and pairs: to and from fp32, and the instructions that all kernels use on them.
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

// The rest take the type at run time.
FLASH_EXT_DEVICE float widen(uint16_t bits, DType dtype) {
  return dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits * 0x10000u);
}

// One instruction, for normal numbers.
FLASH_EXT_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FLASH_EXT_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FLASH_EXT_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FLASH_EXT_DEVICE float load_element(const void* data, int64_t index, DType dtype) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  return widen(static_cast<const uint16_t*>(data)[index], dtype);
}

FLASH_EXT_DEVICE void store_element(void* data, int64_t index, DType dtype, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<__half*>(data)[index] = __float2half_rn(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16_rn(value);
  }
}

}  // namespace flash_ext
