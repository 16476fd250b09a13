// A warp's two kinds of matrix product. The right operand is always a streamed tile.
#pragma once

#include "attention/mma/arch.cuh"

namespace flash_ext::attention::mma {

// Calls visit(begin, end) for the channels of a tile, in blocks of 16. The common head dims 72 and 80 run in
// the kernel of width 96, whose last block is worth a branch.
template <int kWidth, class Visit>
FLASH_EXT_DEVICE void for_used_channels(int width, Visit visit) {
  constexpr int kAlwaysUsed = kWidth == 96 ? 80 : kWidth;
  visit(cute::Int<0>{}, cute::Int<kAlwaysUsed>{});
  if constexpr (kAlwaysUsed < kWidth) {
    if (width > kAlwaysUsed) visit(cute::Int<kAlwaysUsed>{}, cute::Int<kWidth>{});
  }
}

// Adds left * right to the 16 x 16 block at (row, col).
template <class Config, int kHeight, int kWidth>
FLASH_EXT_DEVICE void multiply_block(Fragment<kHeight, kWidth>& sums, int row, int col, const Operand& left,
                                     const Operand& right) {
  using Arch = typename Config::Arch;
  Arch::template multiply_add<Config::kType>(sums.blocks[row / 16][col / 8], left, right[0], right[1]);
  Arch::template multiply_add<Config::kType>(sums.blocks[row / 16][col / 8 + 1], left, right[2], right[3]);
}

// Left operands, which are read as a held one is: a warp's registers, and a shared tile from `first_row` on.
template <class Packed>
struct InRegisters {
  const Packed& packed;

  FLASH_EXT_DEVICE void read(Operand& block, int row, int col) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) block[word] = packed.blocks[row / 16][col / 16][word];
  }
};

template <class Tile>
struct RowsOf {
  const Tile& tile;
  int first_row;

  FLASH_EXT_DEVICE void read(Operand& block, int row, int col) const {
    tile.read_left(block, first_row, row, col);
  }
};

// scores = held * tile^T, from the tile's row `first_col` on
template <class Config, int kHeight, int kCols, int kTileRows, int kWidth, class HeldOperand>
FLASH_EXT_DEVICE void multiply(Fragment<kHeight, kCols>& scores, const HeldOperand& held,
                               const SharedTile<kTileRows, kWidth>& tile, int width, int first_col = 0) {
  scores.clear();
  for_used_channels<kWidth>(width, [&](auto begin, auto end) {
#pragma unroll
    for (int channel = begin; channel < end; channel += 16) {
      Operand left[kHeight / 16], right[kCols / 16];
#pragma unroll
      for (int row = 0; row < kHeight; row += 16) held.read(left[row / 16], row, channel);
#pragma unroll
      for (int col = 0; col < kCols; col += 16)
        tile.read_right_by_rows(right[col / 16], first_col + col, channel);
#pragma unroll
      for (int col = 0; col < kCols; col += 16) {
#pragma unroll
        for (int row = 0; row < kHeight; row += 16) {
          multiply_block<Config>(scores, row, col, left[row / 16], right[col / 16]);
        }
      }
    }
  });
}

// sums += rounded weights * tile
template <class Config, int kHeight, int kCols, int kWidth>
FLASH_EXT_DEVICE void accumulate(Fragment<kHeight, kWidth>& sums,
                                 const PackedFragment<Config::kType, kHeight, kCols>& weights,
                                 const SharedTile<kCols, kWidth>& tile, int width) {
  for_used_channels<kWidth>(width, [&](auto begin, auto end) {
#pragma unroll
    for (int col = 0; col < kCols; col += 16) {
#pragma unroll
      for (int channel = begin; channel < end; channel += 16) {
        Operand right;
        tile.read_right_by_cols(right, col, channel);
#pragma unroll
        for (int row = 0; row < kHeight; row += 16) {
          multiply_block<Config>(sums, row, channel, weights.blocks[row / 16][col / 16], right);
        }
      }
    }
  });
}

// The same for the tile's rows from kBegin to kEnd, and for part number `part` of its channels.
template <class Config, int kBegin, int kEnd, int kHeight, int kWidth, class Weights, class Tile>
FLASH_EXT_DEVICE void accumulate_part(Fragment<kHeight, kWidth>& sums, const Weights& weights,
                                      const Tile& tile, int part) {
  constexpr int kRun = kWidth % 64 == 0 ? kWidth : 32;  // A part may start inside a panel.
#pragma unroll
  for (int col = kBegin; col < kEnd; col += 16) {
    Operand left[kHeight / 16], right;
#pragma unroll
    for (int row = 0; row < kHeight; row += 16) weights.read(left[row / 16], row, col);
#pragma unroll
    for (int channel = 0; channel < kWidth; channel += 16) {
      tile.read_right_by_cols(right, col, channel % kRun, part * kWidth + channel / kRun * kRun);
#pragma unroll
      for (int row = 0; row < kHeight; row += 16)
        multiply_block<Config>(sums, row, channel, left[row / 16], right);
    }
  }
}

}  // namespace flash_ext::attention::mma
