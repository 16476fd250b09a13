// Sequences so short that all of a head's scores are one tile. Memory bounds them, so every family uses
// mma.sync, and a CTA is as small as its sequence: a warp for each 16 queries. Many such CTAs share an SM.
#pragma once

#include "attention/mma/cta.cuh"
#include "attention/mma/held.cuh"
#include "attention/mma/products.cuh"
#include "attention/tile/dropout.cuh"
#include "attention/tile/logits.cuh"

namespace flash_ext::attention::mma {

// Config gives Arch, kFamily, kType, kWidth and kTiles, whose rows and columns are the same number.
template <class Config>
using ShortOperand = SharedTile<Config::kTiles.cols, Config::kWidth>;

// `listed` is null unless sequences are packed. Then one that the tile kernels take has no rows.
FLASH_EXT_DEVICE BlockPlace place_of(int sequence, const Problem& problem, const BlockPlace* listed) {
  return listed != nullptr ? listed[sequence] : BlockPlace{problem.band, sequence, 0, sequence, sequence};
}

// One head of a sequence, as a warp sees it. It takes the place of a schedule.
template <class Config>
struct ShortHead {
  static constexpr int kLength = Config::kTiles.cols;
  using Operand = ShortOperand<Config>;
  using Scores = Fragment<16, kLength>;

  const Params& params;
  const Block& block;
  int head;
  const int kv_head;
  const int warp_row = threadIdx.x / 32 * 16;
  const MaskTable no_table{};

  // Both start copies, which `wait_for_copies` and a barrier end.
  FLASH_EXT_DEVICE void load_by_query(Operand& tile, const HalfTensor& tensor, int width) const {
    TileCopy<Config, Operand>(tensor, width, {block.row_origin, head}).start(tile, {0, 0, block.band.rows});
  }
  FLASH_EXT_DEVICE void load_by_key(Operand& tile, const HalfTensor& tensor, int width) const {
    TileCopy<Config, Operand>(tensor, width, {block.col_origin, kv_head})
        .start(tile, {0, 0, block.band.cols});
  }

  FLASH_EXT_DEVICE ScoreTile<true> tile() const {
    const Range clear =
        params.problem.has_key_range ? Range::none() : block.band.seen_by_all({warp_row, warp_row + 16});
    return {{0, false}, params.options, no_table, block, head, warp_row, clear};
  }

  // This warp's rows of left * right^T.
  FLASH_EXT_DEVICE void multiply(Scores& product, Operand& left, const Operand& right, int width) const {
    mma::multiply<Config>(product, HeldInShared<Config, Config::kWidth>(left), right, width);
  }

  // The weights are not yet divided by their sum.
  FLASH_EXT_DEVICE void make_weights(Scores& weights, OnlineSoftmax<2>& softmax, Operand& q,
                                     const Operand& k) const {
    multiply(weights, q, k, params.problem.dims.qk);
    apply_options<Tier::kGeneral>(weights, tile());
    if (params.problem.has_mask) {
      tile().template with_entries<uint8_t>(weights, params.options.mask, [](float& score, uint8_t visible) {
        score = visible ? score : -INFINITY;
      });
    }
    softmax.start(weights, params.scale.base2);
  }
};

}  // namespace flash_ext::attention::mma
