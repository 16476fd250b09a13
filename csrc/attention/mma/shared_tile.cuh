// A tile in shared memory, laid out so that 16-byte writes and ldmatrix reads meet no bank conflict.
#pragma once

// The few CuTe headers needed. cute/tensor.hpp would add every other architecture's atoms to each compile.
#include <cute/arch/copy_sm75.hpp>
#include <cute/swizzle.hpp>

#include "common/fragment.cuh"

namespace flash_ext::attention::mma {

inline constexpr int kPieceWidth = 8;  // the elements in 16 bytes

// A 16 x 16 block in a warp's registers, as four 8 x 8 matrices.
using Operand = uint32_t[4];

enum class Layout {
  // A swizzle spans at most 128 bytes, so the tile is stored as panels of that many columns.
  kSwizzled,
  // Columns of pieces, with a piece of padding after each. A warp then finds every block from one address,
  // where a swizzle takes four registers or more.
  kStrips
};

template <int kHeight_, int kWidth_, Layout kLayout = Layout::kSwizzled>
struct alignas(128) SharedTile {
  static constexpr int kHeight = kHeight_;
  static constexpr int kWidth = kWidth_;
  static constexpr int kPanelWidth = kWidth % 64 == 0 ? 64 : 32;

  static constexpr bool kInStrips = kLayout == Layout::kStrips;

  char bytes[(kHeight + kInStrips) * kWidth * 2];

  // Where the piece at (row + row_step, col + col_step) starts. The steps are constants, and are kept out of
  // the swizzle so that they become immediate offsets. `row_step` is a multiple of 8; `col` lies in the first
  // panel, and has no bit in common with `col_step`.
  static FLASH_EXT_DEVICE int offset_of(int row, int col, int row_step, int col_step) {
    if (kInStrips) return strip_at(col) + strip_at(col_step) + (row + row_step) * 16 + (col & 7) * 2;
    using Swizzle = cute::Swizzle<kPanelWidth == 64 ? 3 : 2, 4, 3>;
    const int own = Swizzle::apply((row * kPanelWidth + col) * 2);
    return (own ^ (col_step % kPanelWidth * 2)) +
           (col_step / kPanelWidth * kHeight + row_step) * kPanelWidth * 2;
  }

  // The block at (warp_row + row, col), as a left operand.
  FLASH_EXT_DEVICE void read_left(Operand& block, int warp_row, int row, int col) const {
    const int lane = threadIdx.x % 32;
    read<cute::SM75_U32x4_LDSM_N>(block, offset_of(warp_row + lane % 16, lane / 16 * 8, row, col));
  }

  // As two right operands of a product that sums over the tile's columns: one for each 8 rows.
  FLASH_EXT_DEVICE void read_right_by_rows(Operand& block, int row, int col) const {
    const int lane = threadIdx.x % 32;
    read<cute::SM75_U32x4_LDSM_N>(block, offset_of(lane / 16 * 8 + lane % 8, lane & 8, row, col));
  }

  // As two right operands of a product that sums over the tile's rows: one for each 8 columns. The block is
  // at column `warp_col + col`, and those two have no bit in common.
  FLASH_EXT_DEVICE void read_right_by_cols(Operand& block, int row, int col, int warp_col = 0) const {
    const int lane = threadIdx.x % 32;
    read<cute::SM75_U16x8_LDSM_T>(block, offset_from(warp_col, lane % 16, lane / 16 * 8, row, col));
  }

  // Likewise, but the block's transpose as a left operand.
  FLASH_EXT_DEVICE void read_left_by_cols(Operand& block, int row, int col, int warp_col) const {
    const int lane = threadIdx.x % 32;
    read<cute::SM75_U16x8_LDSM_T>(block, offset_from(warp_col, lane / 16 * 8 + lane % 8, lane & 8, row, col));
  }

  // Copies a warp's rows from its registers.
  template <DType kType, int kRows, int kCols>
  FLASH_EXT_DEVICE void write(const PackedFragment<kType, kRows, kCols>& fragment, int warp_row) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int row = 0; row < kRows; row += 8) {
#pragma unroll
      for (int col = 0; col < kCols; col += 8) {
        *reinterpret_cast<uint32_t*>(bytes + offset_of(warp_row + lane / 4, lane % 4 * 2, row, col)) =
            fragment.blocks[row / 16][col / 16][row / 8 % 2 + col / 8 % 2 * 2];
      }
    }
  }

 private:
  static FLASH_EXT_DEVICE int strip_at(unsigned col) { return col / kPieceWidth * (kHeight + 1) * 16; }

  static FLASH_EXT_DEVICE int offset_from(int warp_col, int row, int col, int row_step, int col_step) {
    if (kInStrips) return strip_at(warp_col) + offset_of(row, col, row_step, col_step);
    return warp_col / kPanelWidth * kHeight * kPanelWidth * 2 +
           offset_of(row, warp_col % kPanelWidth + col, row_step, col_step);
  }

  template <class Atom>
  FLASH_EXT_DEVICE void read(Operand& block, int offset) const {
    Atom::copy(*reinterpret_cast<const cute::uint128_t*>(bytes + offset), block[0], block[1], block[2],
               block[3]);
  }
};

}  // namespace flash_ext::attention::mma
