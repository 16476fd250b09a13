// dQ in a launch that holds keys. It sums over all warps' keys, so they pass their dS^T through shared
// memory. Each then makes a piece of the step's dQ and adds it to fp32 sums in global memory.
//
// That happens a step late, so that the barrier which starts a step serves for dS too.
#pragma once

#include "attention/mma/products.cuh"
#include "attention/mma/warp_rows.cuh"
#include "attention/model/workspace.h"

namespace flash_ext::attention::mma {

template <class Config>
struct QueryGradient {
  static constexpr int kKeys = Config::kTiles.rows();
  static constexpr int kCols = Config::kTiles.cols;
  // A warp's piece: these many queries, and of each kStride channels 16.
  static constexpr int kQueries = Config::kDims.qk / 16 % (Config::kTiles.warps * 32 / kCols) == 0 ? 32 : 16;
  static constexpr int kWarpsAcross = Config::kTiles.warps * kQueries / kCols;
  static constexpr int kStride = kWarpsAcross * 16;
  static constexpr int kChannels = Config::kDims.qk / kWarpsAcross;

  SharedTile<kKeys, kCols> score_gradient;
  float* sums;  // of the tile's first query
  int queries;  // from there to the end of the sequence; 0 before the first step

  FLASH_EXT_DEVICE void pass_on(
      const PackedFragment<Config::kType, Config::kTiles.warp_rows, kCols>& gradient, float* tile_sums,
      int queries_left) {
    score_gradient.write(gradient, WarpRows<Config>::in_block());
    if (threadIdx.x == 0) sums = tile_sums, queries = queries_left;
    __syncwarp();
  }

  // After a barrier that follows every warp's `pass_on`. `width` is that of the sums.
  FLASH_EXT_DEVICE void add(const SharedTile<kKeys, Config::kDims.qk>& keys, int width) const {
    static_assert(kChannels % 16 == 0);
    const int warp = uniform(threadIdx.x / 32);
    const int first_query = warp / kWarpsAcross * kQueries, first_channel = warp % kWarpsAcross * 16;
    if (first_query >= queries || first_channel >= width) return;

    Fragment<kQueries, kChannels> piece;
    piece.clear();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      Operand left[kQueries / 16], right;
#pragma unroll
      for (int row = 0; row < kQueries; row += 16)
        score_gradient.read_left_by_cols(left[row / 16], key, row, first_query);
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += 16) {
        keys.read_right_by_cols(right, key, channel / 16 * kStride, first_channel);
#pragma unroll
        for (int row = 0; row < kQueries; row += 16)
          multiply_block<Config>(piece, row, channel, left[row / 16], right);
      }
    }

#pragma unroll
    for (int row = 0; row < kQueries; row += 16) {
      const int query = first_query + row;
      if (query >= queries) break;
      float* const own = sums + (query * width + first_channel * 16 + threadIdx.x % 32);
      __builtin_assume(__isGlobal(own));
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) {
        const int step = i / 8 * kStride + i / 4 % 2 * 8;  // from the warp's first channel
        if (first_channel + step < width)
          atomicAdd(own + step * 16 + i % 4 * 32, piece.blocks[row / 16][i / 4][i % 4]);
      }
    }
  }
};

}  // namespace flash_ext::attention::mma
