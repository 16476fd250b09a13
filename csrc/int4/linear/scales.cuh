// How the fused kernels get a weight's scales. Rows of those have any alignment and type, so they come
// through registers, a window ahead of their use.
#pragma once

#include "int4/linear/linear.h"
#include "int4/pairs.cuh"

namespace flash_ext::linear {

// Loads `bits` if `inside`, and else clears them. In plain C++ the compiler would branch round each load.
template <class Bits>
FLASH_EXT_DEVICE void load_if(bool inside, uint32_t& bits, const Bits* from) {
  bits = 0;
  if constexpr (sizeof(Bits) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
                 : "+r"(bits)
                 : "l"(from), "r"(uint32_t{inside})
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
                 : "+r"(bits)
                 : "l"(from), "r"(uint32_t{inside})
                 : "memory");
  }
}

// The groups in a row of the weight. Their size is a power of two, unless there is only one.
struct Groups {
  int count;
  int shift;

  explicit Groups(const Problem& problem)
      : count(static_cast<int>(ceil_div<int64_t>(problem.sizes.width, problem.weight.group_size))),
        shift(count == 1 ? 31 : __builtin_ctz(problem.weight.group_size)) {}

  FLASH_EXT_DEVICE uint32_t of(uint32_t column) const { return column >> shift; }
  FLASH_EXT_DEVICE uint32_t in_window(uint32_t column) const { return of(column) % kWindowGroups; }
  FLASH_EXT_DEVICE int window_of(uint32_t column) const { return of(column) / kWindowGroups; }
};

// In shared memory. An entry is a scale and an offset in x's type.
template <int kRows>
struct alignas(8) ScaleWindow {
  uint32_t entries[kWindowGroups][window_line(kRows)];
};

// Doubles each half of an entry. Written with these functions, that costs no instruction of its own.
FLASH_EXT_DEVICE PairCoding coding_of(uint32_t entry) {
  const __half2 both = as_pair<DType::kFloat16>(entry), scale = __low2half2(both),
                offset = __high2half2(both);
  return {reinterpret_cast<const uint32_t&>(scale), reinterpret_cast<const uint32_t&>(offset)};
}

// One of the kThreads that fill such windows together. Past the weight's ends they get zeros.
template <DType kType, int kRows, int kThreads>
class ScaleLoader {
 public:
  FLASH_EXT_DEVICE ScaleLoader(const Problem& problem, const Groups& groups, int first_row)
      : problem_(problem), groups_(groups), first_row_(first_row) {}

  FLASH_EXT_DEVICE void load(int window) {
    if (problem_.weight.dtype == DType::kFloat32) return load_as<uint32_t>(window);
    load_as<uint16_t>(window);
  }

  // The start of each row's scales and offsets, into L2.
  FLASH_EXT_DEVICE void prefetch(int window) const {
    const Int4Rows& weight = problem_.weight;
    const int row = first_row_ + threadIdx.x % kRows;
    const void* const array = threadIdx.x / kRows % 2 == 0 ? weight.scale : weight.offset;
    const int64_t index = int64_t{row} * groups_.count + window * kWindowGroups;
    if (array != nullptr && row < problem_.sizes.outputs)
      prefetch_to_l2(static_cast<const char*>(array) + index * size_of(weight.dtype));
  }

  // What was loaded last, for codes that arrive divided by `divisor`. A barrier must follow.
  FLASH_EXT_DEVICE void publish(ScaleWindow<kRows>& window, float divisor = 1.0f) const {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const float scale = unpack_pair<kType>(pack_pair<kType>(value_of(scales_[i]), 0.0f)).x;
      const float offset = value_of(offsets_[i]);
      const bool symmetric = problem_.weight.offset == nullptr;
      window.entries[own_group()][own_row() + i * kRowsApart] =
          pack_pair<kType>(scale * divisor, symmetric ? -kSymmetricZeroCode * scale : offset);
    }
  }

 private:
  static constexpr int kRowsApart = kThreads / kWindowGroups, kPerThread = kRows / kRowsApart;

  static FLASH_EXT_DEVICE int own_row() { return threadIdx.x % kThreads / kWindowGroups; }
  static FLASH_EXT_DEVICE int own_group() { return threadIdx.x % kWindowGroups; }

  template <class Bits>
  FLASH_EXT_DEVICE void load_as(int window) {
    const int row = first_row_ + own_row(), group = window * kWindowGroups + own_group();
    const int rows_left = group < groups_.count ? problem_.sizes.outputs - row : 0;
    const auto load_rows = [&](uint32_t (&values)[kPerThread], const void* array) {
      const Bits* from = static_cast<const Bits*>(array) + (int64_t{row} * groups_.count + group);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i)
        load_if(i * kRowsApart < rows_left, values[i], from + int64_t{i * kRowsApart} * groups_.count);
    };
    load_rows(scales_, problem_.weight.scale);
    if (problem_.weight.offset != nullptr) load_rows(offsets_, problem_.weight.offset);
  }

  FLASH_EXT_DEVICE float value_of(uint32_t bits) const {
    const DType dtype = problem_.weight.dtype;
    const float if_fp16 = widen(bits, DType::kFloat16),
                otherwise = __uint_as_float(bits << (dtype == DType::kFloat32 ? 0 : 16));
    return dtype == DType::kFloat16 ? if_fp16 : otherwise;
  }

  const Problem& problem_;
  const Groups& groups_;
  const int first_row_;
  uint32_t scales_[kPerThread], offsets_[kPerThread] = {};
};

}  // namespace flash_ext::linear
