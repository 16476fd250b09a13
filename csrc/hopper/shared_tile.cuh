// A tile in shared memory, swizzled so that TMA writes it and wgmma reads it without bank conflicts.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/swizzle.hpp>

#include "common/fragment.cuh"

namespace flash_ext {

// A swizzle spans at most 128 bytes, so a tile is stored as panels of that many columns, one after another.
constexpr int panel_width(int width) { return width % 64 == 0 ? 64 : 32; }

template <DType kType, int kHeight_, int kWidth_, int kPanelWidth_ = panel_width(kWidth_)>
struct alignas(1024) SharedTile {
  static constexpr int kHeight = kHeight_;
  static constexpr int kWidth = kWidth_;
  static constexpr int kPanelWidth = kPanelWidth_;
  static constexpr int kBytes = kHeight * kWidth * size_of(kType);

  uint16_t elements[kHeight * kWidth];

  // Whole panels, from column `first` on.
  template <int kCount>
  FLASH_EXT_DEVICE const auto& columns(int first) const {
    return reinterpret_cast<const SharedTile<kType, kHeight, kCount, kPanelWidth>&>(
        elements[first * kHeight]);
  }

  // Where a lane's piece of a warp's first 16 x 16 block starts, in bytes.
  static FLASH_EXT_DEVICE int own_piece(int warp_row) {
    const int lane = threadIdx.x % 32;
    return offset_of(warp_row + lane % 16, lane / 16 * 8);
  }

  // The 16 bytes at column `step + col`, where `step` is a multiple of 32 and `col` is below that.
  FLASH_EXT_DEVICE uint4 piece(int row, int col, int step) {
    return reinterpret_cast<const uint4&>(piece_at(offset_of(row, col), step));
  }

  // The same at column `panel + col`, where `panel` is a panel's first column and `col` lies in it.
  FLASH_EXT_DEVICE cute::uint128_t& piece_in_panel(int row, int col, int panel) {
    return piece_at(offset_of(row, col), panel);
  }

  // Copies the first columns of a warp's 16 rows into its registers, ready to be a left operand.
  template <int kCount>
  FLASH_EXT_DEVICE void read(PackedFragment<kType, 16, kCount>& fragment, int own_piece) {
#pragma unroll
    for (int col = 0; col < kCount; col += 16) {
      auto& [a, b, c, d] = fragment.blocks[0][col / 16];
      cute::SM75_U32x4_LDSM_N::copy(piece_at(own_piece, col), a, b, c, d);
    }
  }

  FLASH_EXT_DEVICE void write(const PackedFragment<kType, 16, kWidth>& fragment, int own_piece) {
#pragma unroll
    for (int col = 0; col < kWidth; col += 16) {
      const auto& [a, b, c, d] = fragment.blocks[0][col / 16];
      cute::SM90_U32x4_STSM_N::copy(a, b, c, d, piece_at(own_piece, col));
    }
  }

 private:
  static FLASH_EXT_DEVICE int offset_of(int row, int col) {
    using Swizzle = cute::Swizzle<kPanelWidth == 64 ? 3 : 2, 4, 3>;
    return Swizzle::apply((row * kPanelWidth + col) * 2);
  }

  FLASH_EXT_DEVICE cute::uint128_t& piece_at(int own_piece, int col) {
    char* const panel = reinterpret_cast<char*>(&elements[col / kPanelWidth * kPanelWidth * kHeight]);
    return *reinterpret_cast<cute::uint128_t*>(panel + (own_piece ^ (col % kPanelWidth * 2)));
  }
};

}  // namespace flash_ext
