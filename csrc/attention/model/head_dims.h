#pragma once

namespace flash_ext::attention {

// The widths of a head: queries and keys share one, values and the output the other.
struct HeadDims {
  int qk;
  int v;

  constexpr bool operator==(HeadDims other) const { return qk == other.qk && v == other.v; }
  constexpr bool fits_in(HeadDims other) const { return qk <= other.qk && v <= other.v; }
};

}  // namespace flash_ext::attention
