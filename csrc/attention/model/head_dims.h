// The terms of the table of kernels, which kernel_table.h holds.
#pragma once

namespace flash_ext::attention {

// The widths of a head: queries and keys share one, values and the output the other.
struct HeadDims {
  int qk;
  int v;

  constexpr bool operator==(HeadDims other) const { return qk == other.qk && v == other.v; }
  constexpr bool fits_in(HeadDims other) const { return qk <= other.qk && v <= other.v; }
};

enum class Pass { kForward, kBackward, kDecode, kShort };

// A row of the kernel table, for one pass and architecture.
struct KernelRow {
  HeadDims dims;
  Pass pass;
  int arch;
  bool fp16, bf16;
};

}  // namespace flash_ext::attention
