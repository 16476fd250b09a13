// The instructions of the fused linear layer that differ between Turing and later GPUs.
#pragma once

#include "common/element.cuh"
#include "int4/linear/mma/plan.h"

namespace flash_ext::linear::mma {

#if __CUDA_ARCH__ >= 800

template <DType kType>
constexpr bool kHasProduct = true;

// 16 x 8 sums += 16 x 16 weights * 16 x 8 of x
template <DType kType>
FLASH_EXT_DEVICE void multiply_add(float (&sums)[4], const uint32_t (&w)[4], uint32_t x0, uint32_t x1) {
  if constexpr (kType == DType::kFloat16) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x0), "r"(x1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(x0), "r"(x1));
  }
}

// Of 16 bytes to an address in shared memory, or of zeros unless `inside`. `from` is then not read.
struct Copy {
  FLASH_EXT_DEVICE void start(uint32_t to, const void* from, bool inside) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(inside ? 16 : 0)
                 : "memory");
  }
  FLASH_EXT_DEVICE void finish() const {}
};

FLASH_EXT_DEVICE void close_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until no more than the latest `batches` are under way. The instruction takes only a constant.
template <int kMost = kMaxStages - 2>
FLASH_EXT_DEVICE void wait_for_copies(int batches) {
  asm volatile("{ .reg .pred p; setp.eq.s32 p, %0, %1; @p cp.async.wait_group %1; }" ::"r"(batches),
               "n"(kMost)
               : "memory");
  if constexpr (kMost > 0) wait_for_copies<kMost - 1>(batches);
}

#else

template <DType kType>
constexpr bool kHasProduct = kType == DType::kFloat16;

template <DType kType>
FLASH_EXT_DEVICE void multiply_add(float (&sums)[4], const uint32_t (&w)[4], uint32_t x0, uint32_t x1) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(w[2 * half]), "r"(w[2 * half + 1]), "r"(half == 0 ? x0 : x1));
  }
}

// Turing's copies pass through registers. Several that start together share one wait.
struct Copy {
  uint32_t to;
  uint4 chunk;

  FLASH_EXT_DEVICE void start(uint32_t address, const void* from, bool inside) {
    to = address;
    chunk = {0, 0, 0, 0};
    asm("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
        : "l"(from), "r"(uint32_t{inside}));
  }
  FLASH_EXT_DEVICE void finish() const {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(chunk.x), "r"(chunk.y),
                 "r"(chunk.z), "r"(chunk.w)
                 : "memory");
  }
};

FLASH_EXT_DEVICE void close_batch_of_copies() {}
FLASH_EXT_DEVICE void wait_for_copies(int) {}

#endif

}  // namespace flash_ext::linear::mma
