// Turns the codes of a stage into wgmma's left operand.
//
// wgmma wants columns 2i and 2i + 1 of every 8 from lane i of a quad, so that lane takes byte i of each word.
// A thread's two rows are neighbours in the weight, so that their results are too.
#pragma once

#include "int4/linear/sm90/shared.cuh"

namespace flash_ext::linear::sm90 {

// codes_of_byte gives its codes divided by this, and the scales make up for it.
template <DType kType>
constexpr float kCodeDivisor = kType == DType::kFloat16 ? 1.0f : 64.0f;

// The selector copies one byte to both halves of a word. Each half masks its own code where it lies, which
// spares a shift.
template <DType kType>
FLASH_EXT_DEVICE Pair<kType> codes_of_byte(uint32_t word, uint32_t selector) {
  constexpr uint32_t kOwnCodes = 0x00f0000f;
  uint32_t twice;  // __byte_perm would mask the selector first.
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(twice) : "r"(word), "r"(selector));
  if constexpr (kType == DType::kFloat16) {
    constexpr uint32_t kBases = 0x54006400;  // 64 and 1024, whose last bits are worth 1/16 and 1
    return __hsub2(as_pair<kType>(masked_onto<kOwnCodes>(twice, kBases)), as_pair<kType>(kBases));
  } else {
    // The upper code reaches into bf16's exponent, which is harmless only among the subnormal numbers.
    constexpr uint32_t kFactors = 0x7d007f00;  // 2^123 and 2^127, for a last bit of 2^-133
    return __hmul2_rn(as_pair<kType>(twice & kOwnCodes), as_pair<kType>(kFactors));
  }
}

// The first of this thread's two rows, counted within the CTA.
FLASH_EXT_DEVICE int first_own_row() { return threadIdx.x / 4 * 2; }

template <class Shared>
class Decoder {
 public:
  static constexpr DType kType = Shared::kType;
  static constexpr int kColumns = Shared::kStepColumns / 2;  // at a time
  using Weights = RegisterOperand<kType, kColumns>;

  FLASH_EXT_DEVICE explicit Decoder(const Groups& groups) : selector_(kept(threadIdx.x % 4 * 0x1111)) {
    const int row = first_own_row();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      codes_[chunk] = kept((row * kChunks + Shared::place_of_chunk(row, chunk)) * sizeof(uint4));
      scales_[chunk] = kept((groups.of(chunk * kChunkColumns) * window_line(kWarpRows) + row % kWarpRows) *
                            sizeof(uint32_t));
    }
  }

  // `scales` are the window's entries from the step's first group on.
  FLASH_EXT_DEVICE void decode(Weights& weights, int half, const typename Shared::Stage& stage,
                               const uint32_t* scales) const {
#pragma unroll
    for (int i = 0; i < kChunks / 2; ++i) {
      const int chunk = half * kChunks / 2 + i;
      const uint2 entries = read<uint2>(scales, scales_[chunk]);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const PairCoding coding = coding_of(r == 0 ? entries.x : entries.y);
        const uint4 codes = read<uint4>(stage.codes[r], codes_[Shared::place_of_chunk(r, chunk)]);
        const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          weights.blocks[0][2 * i + word / 2][word % 2 * 2 + r] =
              values_of<kType>(codes_of_byte<kType>(words[word], selector_), coding);
        }
      }
    }
  }

 private:
  static constexpr int kChunks = Shared::kRowChunks;

  template <class T>
  static FLASH_EXT_DEVICE T read(const void* base, int bytes) {
    return *reinterpret_cast<const T*>(static_cast<const char*>(base) + bytes);
  }

  uint32_t selector_;
  int codes_[kChunks], scales_[kChunks];  // where the first row has each chunk's, in bytes
};

}  // namespace flash_ext::linear::sm90
