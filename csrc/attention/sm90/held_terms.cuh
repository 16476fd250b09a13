// The launch for dQ holds each row of dO once, so it can make the row terms, for itself and the next launch.
// O is then read under other consumers' products, where a pass would leave the tensor cores idle.
#pragma once

#include "attention/sm90/backward_shared.cuh"
#include "attention/tile/row_terms.cuh"

namespace flash_ext::attention::sm90 {

// For this thread's two rows. `first_row` is that of `dout`, a consumer's tile.
template <DType kType, int kWidth>
FLASH_EXT_DEVICE void make_terms(TermsByRow<2>& made, const BackwardArgs& args, const BlockPlace& place,
                                 int head, int first_row, SharedTile<kType, kWarpgroupRows, kWidth>& dout) {
  constexpr int kStride = 4 * kChannelsPerPiece;  // four threads share a row
  const BackwardParams& params = args.params;
  const int lane = Destination::lane();
  const auto coords = FragmentCoords::of_warp(row_of_warp(), 0, lane);
  const int first_channel = lane % 4 * kChannelsPerPiece;
  QueryTerms terms[] = {{params, args.tensors, place, head, first_row + coords.row(0)},
                        {params, args.tensors, place, head, first_row + coords.row(1)}};

  OutputPiece out[2][kWidth / kStride];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int i = 0; i < kWidth / kStride; ++i) out[r][i] = terms[r].out_piece(first_channel + i * kStride);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float product = 0.f;
#pragma unroll
    for (int i = 0; i < kWidth / kStride; ++i) {
      product += out[r][i].template dot<kType>(dout.piece(coords.row(r), first_channel, i * kStride),
                                               params.out_residual != nullptr);
    }
    terms[r].finish(sum_across_row(product));
    if (first_channel == 0) terms[r].write();
  }
  __syncwarp();
  made.load([&](RowTerm term, int r) { return terms[r][term]; });
}

}  // namespace flash_ext::attention::sm90
