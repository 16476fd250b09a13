// dQ in a launch that holds keys. It sums over all warps' keys, so they pass their dS^T through shared
// memory. Each then makes a piece of the step's dQ and adds it to fp32 sums in global memory.
//
// That happens a step late, so that the barrier which starts a step serves for dS too.
#pragma once

#include "attention/mma/products.cuh"
#include "attention/mma/warp_rows.cuh"
#include "attention/model/workspace.h"

namespace flash_ext::attention::mma {

template <class Config, Layout kLayout = Layout::kSwizzled>
struct QueryGradient {
  static constexpr int kKeys = Config::kTiles.rows();
  static constexpr int kCols = Config::kTiles.cols;
  // A warp's piece: these many queries, and of each kStride channels 16.
  static constexpr int kQueries = Config::kDims.qk / 16 % (Config::kTiles.warps * 32 / kCols) == 0 ? 32 : 16;
  static constexpr int kWarpsAcross = Config::kTiles.warps * kQueries / kCols;
  static constexpr int kStride = kWarpsAcross * 16;
  using Keys = SharedTile<kKeys, Config::kDims.qk, kLayout>;
  using ScoreGradient = SharedTile<kKeys, kCols, kLayout>;

  ScoreGradient score_gradient;
  float* sums;  // of the tile's first query
  int queries;  // from there to the end of the sequence; 0 before the first step

  FLASH_EXT_DEVICE void pass_on(
      const PackedFragment<Config::kType, Config::kTiles.warp_rows, kCols>& gradient, float* tile_sums,
      int queries_left) {
    score_gradient.write(gradient, WarpRows<Config>::in_block());
    if (threadIdx.x == 0) sums = tile_sums, queries = queries_left;
    __syncwarp();
  }

  // Makes the channels from kBegin to kEnd, after a barrier that follows every warp's `pass_on`. `width` is
  // that of the sums.
  template <int kBegin = 0, int kEnd = Config::kDims.qk>
  FLASH_EXT_DEVICE void add(const Keys& keys, int width) const {
    static_assert(kBegin % kStride == 0 && kEnd % kStride == 0);
    constexpr int kOwn = (kEnd - kBegin) / kWarpsAcross;
    constexpr int kChannels = kOwn % 32 == 0 ? 32 : kOwn;  // There are no registers for 64 at a time.
    const int warp = uniform(threadIdx.x / 32);
    const int first_query = warp / kWarpsAcross * kQueries, first_channel = warp % kWarpsAcross * 16;
    if (first_query >= queries || first_channel >= width) return;
#pragma unroll
    for (int begin = kBegin; begin < kEnd; begin += kChannels * kWarpsAcross)
      add_piece<kChannels>(keys, width, first_query, first_channel, begin);
  }

 private:
  // The piece starts at channel `first_channel + begin`, of which the second is a constant.
  template <int kChannels>
  FLASH_EXT_DEVICE void add_piece(const Keys& keys, int width, int first_query, int first_channel,
                                  int begin) const {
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
        keys.read_right_by_cols(right, key, begin + channel / 16 * kStride, first_channel);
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
      for (int block = 0; block < kChannels / 8; ++block) {
        const int step = begin + block / 2 * kStride + block % 2 * 8;  // from `first_channel`
        if (first_channel + step >= width) break;
#pragma unroll
        for (int i = 0; i < 4; ++i) atomicAdd(own + step * 16 + i * 32, piece.blocks[row / 16][block][i]);
      }
    }
  }
};

}  // namespace flash_ext::attention::mma
