// A matrix spread over a warp's registers the way tensor cores leave it. wgmma and mma.sync agree on this:
// of each 16 x 8 block, a thread holds two adjacent columns in two rows that lie 8 apart.
#pragma once

#include <cstdint>

#include "common/element.cuh"

namespace flash_ext {

inline constexpr unsigned kWholeWarp = 0xffffffffu;

// The same value in every lane, said in a way that lets the compiler keep it in a uniform register.
FLASH_EXT_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// To sums in global memory, which are aligned to 16 bytes.
FLASH_EXT_DEVICE void add_four(float* sums, const float (&values)[4]) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) atomicAdd(sums + i, values[i]);
#endif
}

// A value that stays in its register. One made from threadIdx would be made again for each use, and reading
// that waits in the same queue as shared memory.
FLASH_EXT_DEVICE int kept(int value) { return __shfl_sync(kWholeWarp, value, threadIdx.x % 32); }

// Hides where a pointer came from. The compiler would else keep each of its parts in registers.
template <class T>
FLASH_EXT_DEVICE const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// fp32, kHeight x kWidth for each warp. A thread's own part is indexed (r, c), r < kRows and c < kCols.
template <int kHeight, int kWidth>
struct Fragment {
  static constexpr int kRows = kHeight / 8;
  static constexpr int kCols = kWidth / 4;

  float blocks[kHeight / 16][kWidth / 8][4];

  FLASH_EXT_DEVICE float& operator()(int r, int c) { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  FLASH_EXT_DEVICE float operator()(int r, int c) const { return blocks[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Calls visit(element, r, c), column by column: the order in which a product consumes them.
  template <class Visit>
  FLASH_EXT_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int c = 0; c < kCols; c += 2) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        visit((*this)(r, c), r, c);
        visit((*this)(r, c + 1), r, c + 1);
      }
    }
  }

  FLASH_EXT_DEVICE void clear() {
    for_each([](float& x, int, int) { x = 0.f; });
  }
};

// Where a thread's elements lie in the whole matrix.
struct FragmentCoords {
  int first_row;  // of this thread
  int first_col;

  // For a warp whose fragment starts at (row, col).
  static FLASH_EXT_DEVICE FragmentCoords of_warp(int row, int col, int lane = threadIdx.x % 32) {
    return {row + lane / 4, col + lane % 4 * 2};
  }

  static FLASH_EXT_DEVICE constexpr int col_step(int c) { return c / 2 * 8 + c % 2; }

  FLASH_EXT_DEVICE int row(int r) const { return first_row + r * 8; }
  FLASH_EXT_DEVICE int col(int c) const { return first_col + col_step(c); }
};

// 16-bit, as the left operand of a product: four words for each 16 x 16 block.
template <DType kType, int kHeight, int kWidth>
struct PackedFragment {
  uint32_t blocks[kHeight / 16][kWidth / 16][4];

  FLASH_EXT_DEVICE void pack(const Fragment<kHeight, kWidth>& source) {
#pragma unroll
    for (int c = 0; c < source.kCols; c += 2) {
#pragma unroll
      for (int r = 0; r < source.kRows; ++r) {
        blocks[r / 2][c / 4][c % 4 + r % 2] = pack_pair<kType>(source(r, c), source(r, c + 1));
      }
    }
  }
};

// The four threads that share a row each end with the whole row's result.
FLASH_EXT_DEVICE float max_across_row(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

FLASH_EXT_DEVICE float sum_across_row(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

}  // namespace flash_ext
