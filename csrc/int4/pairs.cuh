// Affine codes to 16-bit values, two at a time, for tensor cores. Each value is rounded once.
#pragma once

#include "int4/format.cuh"

namespace flash_ext {

// Each holds two 16-bit numbers.
struct PairCoding {
  uint32_t scale, offset;
};

// The numbers whose last bit is worth 1, twice: 1024 in fp16, and 128 in bf16.
template <DType kType>
constexpr uint32_t kCodeBase = kType == DType::kFloat16 ? 0x64006400u : 0x43004300u;

// (word & kMask) | base, which the compiler would make two instructions.
template <uint32_t kMask>
FLASH_EXT_DEVICE uint32_t masked_onto(uint32_t word, uint32_t base) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "n"(kMask), "r"(base));
  return result;
}

// kCodeBase plus the lowest code of each half of `word`.
template <DType kType>
FLASH_EXT_DEVICE uint32_t raised_codes(uint32_t word) {
  return masked_onto<0x000f000f>(word, kCodeBase<kType>);
}

template <DType kType>
using Pair = std::conditional_t<kType == DType::kFloat16, __half2, __nv_bfloat162>;

template <DType kType>
FLASH_EXT_DEVICE Pair<kType> as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<kType>&>(bits);
}

template <DType kType>
FLASH_EXT_DEVICE uint32_t values_of(Pair<kType> codes, PairCoding coding) {
  const Pair<kType> values = __hfma2(codes, as_pair<kType>(coding.scale), as_pair<kType>(coding.offset));
  return reinterpret_cast<const uint32_t&>(values);
}

// The values of the lowest code of each half of `word`.
template <DType kType>
FLASH_EXT_DEVICE uint32_t decode_pair(uint32_t word, PairCoding coding) {
  return values_of<kType>(
      __hsub2(as_pair<kType>(raised_codes<kType>(word)), as_pair<kType>(kCodeBase<kType>)), coding);
}

}  // namespace flash_ext
