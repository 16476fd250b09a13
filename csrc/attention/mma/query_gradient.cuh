// dQ in a launch that holds keys. It sums over all warps' keys, so they pass their dS^T through shared
// memory. Each then makes a piece of the step's dQ and adds it to fp32 sums in global memory.
#pragma once

#include "attention/mma/products.cuh"
#include "attention/mma/warp_rows.cuh"
#include "attention/model/workspace.h"

namespace flash_ext::attention::mma {

template <class Config>
struct QueryGradient {
  static constexpr int kKeys = Config::kTiles.rows();
  static constexpr int kCols = Config::kTiles.cols;
  // A warp's piece.
  static constexpr int kQueries = 32;
  static constexpr int kWarpsAcross = Config::kTiles.warps / (kCols / kQueries);
  static constexpr int kChannels = Config::kDims.qk / kWarpsAcross;

  SharedTile<kKeys, kCols> score_gradient;

  FLASH_EXT_DEVICE void pass_on(
      const PackedFragment<Config::kType, Config::kTiles.warp_rows, kCols>& gradient) {
    score_gradient.write(gradient, WarpRows<Config>::in_block());
  }

  // After a barrier that follows every warp's `pass_on`.
  FLASH_EXT_DEVICE void add(const SharedTile<kKeys, Config::kDims.qk>& keys, const HeadTensor<float>& sums,
                            int origin, int head, int tile_col, int queries) const {
    static_assert(kChannels % 16 == 0 && kSumChannels % kChannels == 0);
    const int warp = uniform(threadIdx.x / 32);
    const int first_query = warp / kWarpsAcross * kQueries, first_channel = warp % kWarpsAcross * kChannels;
    if (first_channel >= sums.row_stride) return;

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
        keys.read_right_by_cols(right, key, channel, first_channel);
#pragma unroll
        for (int row = 0; row < kQueries; row += 16)
          multiply_block<Config>(piece, row, channel, left[row / 16], right);
      }
    }

#pragma unroll
    for (int row = 0; row < kQueries; row += 16) {
      const int query = tile_col + first_query + row;
      if (query >= queries) break;
      float* const own = sums.at(origin, head, query) + (first_channel * 16 + threadIdx.x % 32);
#pragma unroll
      for (int i = 0; i < kChannels / 2; ++i) atomicAdd(own + i * 32, piece.blocks[row / 16][i / 4][i % 4]);
    }
  }
};

}  // namespace flash_ext::attention::mma
