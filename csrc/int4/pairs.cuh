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

// That base plus the lowest code of each half of `word`.
template <DType kType>
FLASH_EXT_DEVICE uint32_t raised_codes(uint32_t word) {
  uint32_t raised;  // (word & mask) | base, which the compiler would make two instructions
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(raised) : "r"(word), "r"(kCodeBase<kType>));
  return raised;
}

// The values of the same codes.
template <DType kType>
FLASH_EXT_DEVICE uint32_t decode_pair(uint32_t word, PairCoding coding) {
  using Pair = std::conditional_t<kType == DType::kFloat16, __half2, __nv_bfloat162>;
  const auto as_pair = [](const uint32_t& bits) { return reinterpret_cast<const Pair&>(bits); };
  const uint32_t raised = raised_codes<kType>(word), base = kCodeBase<kType>;
  const Pair values =
      __hfma2(__hsub2(as_pair(raised), as_pair(base)), as_pair(coding.scale), as_pair(coding.offset));
  return reinterpret_cast<const uint32_t&>(values);
}

}  // namespace flash_ext
