// Tensor cores round their running sums towards zero. Over millions of keys that takes a percent off the
// output, so a long row is summed in legs, whose results wait here and are added with proper rounding.
#pragma once

#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

// What a leg of this many tiles loses is below the rounding of fp16.
inline constexpr int kLegTiles = 256;

template <int kHeight, int kWidth>
class EarlierLegs {
 public:
  using Out = Fragment<kHeight, kWidth>;
  using Softmax = OnlineSoftmax<Out::kRows>;

  // The caller keeps it, uninitialized. It stays in local memory, which short rows
  // never touch.
  using Storage = float[Out::kRows * (Out::kCols + 2) + 1];

  FLASH_EXT_DEVICE explicit EarlierLegs(bool exist = false) : exist_(exist) {}

  FLASH_EXT_DEVICE bool exist() const { return exist_; }

  // When no product is pending. After the last leg, `out` and `softmax` cover the whole row. After any other,
  // they are cleared.
  FLASH_EXT_DEVICE void end_leg(Storage& storage, Out& out, Softmax& softmax, float scale, bool is_last) {
    if (__builtin_expect(is_last && !exist_, true)) return;
    const Words earlier(storage);
    if (exist_) join(earlier, out, softmax, scale);
    exist_ = !is_last;
    if (is_last) return;
#pragma unroll
    for (int r = 0; r < Out::kRows; ++r) earlier.max(r) = softmax.max[r], earlier.sum(r) = softmax.sum[r];
    out.for_each([&](float& x, int r, int c) { earlier.out(r, c) = x, x = 0.f; });
    softmax.clear();
  }

 private:
  struct Words {
    float* words;

    // With indices that it knew, ptxas would keep some of the words in registers. So a zero is hidden from
    // it.
    FLASH_EXT_DEVICE explicit Words(Storage& storage) {
      int zero;
      asm volatile("mov.u32 %0, %%tid.z;" : "=r"(zero));
      words = storage + zero;
    }

    FLASH_EXT_DEVICE float& out(int r, int c) const { return words[r * Out::kCols + c]; }
    FLASH_EXT_DEVICE float& max(int r) const { return out(Out::kRows, r); }
    FLASH_EXT_DEVICE float& sum(int r) const { return max(Out::kRows + r); }
  };

  static FLASH_EXT_DEVICE void join(const Words& earlier, Out& out, Softmax& softmax, float scale) {
    float own[Out::kRows], theirs[Out::kRows];
#pragma unroll
    for (int r = 0; r < Out::kRows; ++r) {
      const float max = fmaxf(earlier.max(r), softmax.max[r]);
      own[r] = shrink(softmax.max[r], max, scale), theirs[r] = shrink(earlier.max(r), max, scale);
      softmax.max[r] = max;
      softmax.sum[r] = fmaf(earlier.sum(r), theirs[r], softmax.sum[r] * own[r]);
    }
    out.for_each([&](float& x, int r, int c) {
      if (r % 2 == 0 && c % 4 == 0)
        __syncwarp();  // Or ptxas loads all at once, for which there are no registers.
      x = fmaf(earlier.out(r, c), theirs[r], x * own[r]);
    });
  }

  bool exist_;
};

}  // namespace flash_ext::attention
