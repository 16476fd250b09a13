// What differs between Turing and Ampere: the depth of a product, and the way into shared memory.
// These are tags and not tests of __CUDA_ARCH__, so that a newer GPU can run either.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include <type_traits>

#include "attention/mma/shared_tile.cuh"
#include "attention/plan/family.h"

namespace flash_ext::attention::mma {

// The compiler moves a plain load down to its use, which would leave no work to cover it.
FLASH_EXT_DEVICE void load_now(uint4& word, const void* from) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(from));
}
FLASH_EXT_DEVICE void load_now(float& word, const void* from) {
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(word) : "l"(from));
}

// Both tags offer the same three things:
//   multiply_add    16 x 8 sums += 16 x 16 left operand * 16 x 8 right operand
//   Copy            of one word to shared memory, or of zeros unless `inside`. The destination must be free
//                   from `start` on, and holds the word after `finish` and `wait_for_copies`.
//   wait_for_copies for all that this thread has started

struct Turing {
  template <DType kType>
  static FLASH_EXT_DEVICE void multiply_add(float (&sums)[4], const Operand& left, uint32_t right0,
                                            uint32_t right1) {
    static_assert(kType == DType::kFloat16);
    using Atom = cute::SM75_16x8x8_F32F16F16F32_TN;
    auto& [a, b, c, d] = sums;
    Atom::fma(a, b, c, d, left[0], left[1], right0, a, b, c, d);
    Atom::fma(a, b, c, d, left[2], left[3], right1, a, b, c, d);
  }

  // The word waits in registers, so that the load runs under whatever comes between the two calls.
  template <class Word>
  struct Copy {
    Word word;

    FLASH_EXT_DEVICE void start(void*, const void* from, bool inside) {
      word = {};
      if (inside) load_now(word, from);
    }
    FLASH_EXT_DEVICE void finish(void* to) const { *static_cast<Word*>(to) = word; }
  };

  static FLASH_EXT_DEVICE void wait_for_copies() {}
};

struct Ampere {
  template <DType kType>
  static FLASH_EXT_DEVICE void multiply_add(float (&sums)[4], const Operand& left, uint32_t right0,
                                            uint32_t right1) {
    using Atom = std::conditional_t<kType == DType::kFloat16, cute::SM80_16x8x16_F32F16F16F32_TN,
                                    cute::SM80_16x8x16_F32BF16BF16F32_TN>;
    auto& [a, b, c, d] = sums;
    Atom::fma(a, b, c, d, left[0], left[1], left[2], left[3], right0, right1, a, b, c, d);
  }

  template <class Word>
  struct Copy {
    // Only copies of 16 bytes can go past L1.
    using Atom = std::conditional_t<sizeof(Word) == 16, cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Word>,
                                    cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<Word>>;

    FLASH_EXT_DEVICE void start(void* to, const void* from, bool inside) {
      Atom::copy(*static_cast<const Word*>(from), *static_cast<Word*>(to), inside);
    }
    FLASH_EXT_DEVICE void finish(void*) const {}
  };

  static FLASH_EXT_DEVICE void wait_for_copies() { cute::cp_async_wait<0>(); }
};

template <Family kFamily>
using ArchOf = std::conditional_t<kFamily == Family::kSm75, Turing, Ampere>;

}  // namespace flash_ext::attention::mma
