// The terms of the table of kernels, which kernel_table.h holds.
#pragma once

namespace flash_ext::attention {

// A thread has registers for its share of this many channels of a result. A wide head has more, and is cut
// into two slices that different threads work on.
inline constexpr int kWidestSlice = 256;

// The widths of a head: queries and keys share one, values and the output the other.
struct HeadDims {
  int qk;
  int v;

  constexpr bool operator==(HeadDims other) const { return qk == other.qk && v == other.v; }
  constexpr bool fits_in(HeadDims other) const { return qk <= other.qk && v <= other.v; }

  constexpr bool is_wide() const { return qk > kWidestSlice || v > kWidestSlice; }
  constexpr HeadDims of_slice() const { return is_wide() ? HeadDims{qk / 2, v / 2} : *this; }
  // Keys this wide are those of a latent cache, whose first channels serve as its values.
  constexpr bool is_latent() const { return qk > 2 * kWidestSlice; }
};

enum class Pass { kForward, kBackward, kDecode, kShort, kEightBit };

// A row of the kernel table, for one pass and architecture.
struct KernelRow {
  HeadDims dims;
  Pass pass;
  int arch;
  bool fp16, bf16;
};

}  // namespace flash_ext::attention
