// The sizes of a product with an INT4 weight, and their limits in the fused kernels.
#pragma once

namespace flash_ext::linear {

// out (tokens, outputs) = x (tokens, width) times the transpose of the weight (outputs, width).
struct Sizes {
  int tokens, outputs, width;
};

constexpr int kWidthMultiple = 32;                       // so that rows of codes are whole chunks of 16 bytes
constexpr int kMaxTokens = 1 << 16, kMaxSize = 1 << 30;  // within a grid, and within 32-bit indices

// Scales wait in shared memory, a window of this many groups at a time.
constexpr int kWindowGroups = 16;
// The words that one group takes there. The padding spreads the banks.
constexpr int window_line(int rows) { return rows + 2; }

}  // namespace flash_ext::linear
