// The gradient of a bias is dS, so it leaves a backward kernel as soon as that has made it.
#pragma once

#include "attention/tile/score_tile.cuh"

namespace flash_ext::attention {

// Each instruction adds adjacent bytes. Whatever padding adds is never read.
template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void add_like_table(const Fragment<kHeight, kWidth>& gradient, const ScoreTile& tile) {
  const BiasTable& table = tile.options.bias.by_key;
#pragma unroll
  for (int row = 0; row < kHeight; row += 16) {
    if (static_cast<unsigned>(tile.warp_row + row) >= tile.block.band.rows) continue;
    float* const own = static_cast<float*>(tile.options.bias_gradient.data) + threadIdx.x % 32 * 4 +
                       table.index_of(tile.block.sequence, tile.head, tile.warp_row + row, tile.col);
#pragma unroll
    for (int eight = 0; eight < kWidth / 8; ++eight) {
      if (eight % 2 == 0 && tile.col + 8 * eight >= tile.block.band.cols) break;
      add_four(own + 128 * eight, gradient.blocks[row / 16][eight]);
    }
  }
}

template <int kHeight, int kWidth, class ScoreTile>
FLASH_EXT_DEVICE void store_bias_gradient(const Fragment<kHeight, kWidth>& gradient, const ScoreTile& tile) {
  const BiasGradient& to = tile.options.bias_gradient;
  const int64_t col_stride = ScoreTile::kRowsAreQueries ? to.key_stride : to.query_stride;
  const FragmentCoords coords = tile.coords();

  // Calls write(entry, value) for each real score of row r.
  const auto for_each_in_row = [&](auto* entries, int r, auto write) {
    const int cols_left = tile.row(r) == tile.real_row(r) ? tile.block.band.cols - coords.first_col : 0;
    auto* pair = entries + (tile.start_of_row(to, r) + coords.first_col * col_stride);
#pragma unroll
    for (int c = 0; c < gradient.kCols; c += 2, pair += 8 * col_stride) {
      if (coords.col_step(c) < cols_left) write(pair, gradient(r, c));
      if (coords.col_step(c + 1) < cols_left) write(pair + col_stride, gradient(r, c + 1));
    }
  };
  const auto for_each = [&](auto* entries, auto write) {
#pragma unroll
    for (int r = 0; r < gradient.kRows; ++r) for_each_in_row(entries, r, write);
  };

  float* const floats = static_cast<float*>(to.data);
  if (!ScoreTile::kRowsAreQueries && to.like_table) {
    add_like_table(gradient, tile);
  } else if (to.is_summed && col_stride == 0) {
#pragma unroll
    for (int r = 0; r < gradient.kRows; ++r) {
      float sum = 0.f;
      for_each_in_row(floats, r, [&](float*, float value) { sum += value; });
      sum = sum_across_row(sum);
      if (threadIdx.x % 4 == 0) atomicAdd(floats + tile.start_of_row(to, r), sum);
    }
  } else if (to.is_summed) {
    for_each(floats, [](float* entry, float value) { atomicAdd(entry, value); });
  } else if (tile.options.bias.dtype == DType::kFloat32) {
    for_each(floats, [](float* entry, float value) { *entry = value; });
  } else {
    const bool is_fp16 = tile.options.bias.dtype == DType::kFloat16;
    for_each(static_cast<uint16_t*>(to.data), [&](uint16_t* entry, float value) {
      *entry = is_fp16 ? pack_pair<DType::kFloat16>(value, 0.f) : pack_pair<DType::kBFloat16>(value, 0.f);
    });
  }
  __syncwarp();  // Or ptxas takes the caller's loop for divergent.
}

}  // namespace flash_ext::attention
