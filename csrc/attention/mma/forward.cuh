// Attention forward with mma.sync, for Turing, Ampere and GPUs newer than Hopper.
//
// A CTA holds one block of queries and streams K and V past it, last keys first. Each warp owns 16 or 32 of
// the queries and runs one step for each tile that they see:
//
//     S = Q K^T     P = softmax(S)     O += P V
#pragma once

#include "attention/mma/cached_tiles.cuh"
#include "attention/mma/exchange.cuh"
#include "attention/mma/held.cuh"
#include "attention/mma/products.cuh"
#include "attention/mma/stream.cuh"
#include "attention/tile/dropout.cuh"
#include "attention/tile/forward_results.cuh"
#include "attention/tile/logits.cuh"
#include "attention/tile/long_rows.cuh"

namespace flash_ext::attention::mma {

// Config gives Arch, kFamily, kType, kDims (of a slice), kTier, kFlexible and kTiles.
template <class Config>
struct ForwardShared {
  using Queries = Held<Config, Config::kDims.qk, Config::kTiles.channels_in_registers(0, Config::kDims.qk)>;

  typename StreamedTiles<Config, Config::kDims.qk>::Storage k;
  typename StreamedTiles<Config, Config::kDims.v>::Storage v;
  typename Queries::Storage q;
  PartialScores<Config> partial;
  Block block;
  WarpRows<Config> rows[Config::kTiles.warps];
};

// The keys or the values, which the flexible kernel finds row by row.
template <class Config, int kWidth>
FLASH_EXT_DEVICE auto tiles_of(typename StreamedTiles<Config, kWidth>::Storage& tiles,
                               const HalfTensor& tensor, int width, const ForwardParams& params,
                               const Block& block) {
  if constexpr (Config::kFlexible) {
    return CachedTiles<Config, kWidth>(tiles, tensor, width, params, block);
  } else {
    return StreamedTiles<Config, kWidth>(tiles, tensor, width, {block.col_origin, block.kv_head});
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kTiles.threads() * Config::kTiles.slices,
                                  Config::kTiles.ctas_per_sm)
    forward_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Schedule schedule) {
  using Shared = ForwardShared<Config>;
  constexpr int kWarpRows = Config::kTiles.warp_rows;
  constexpr int kCols = Config::kTiles.cols;
  Shared& shared = shared_of_slice<Config, Shared>();
  const int slice = own_slice<Config>();
  const HeadDims& dims = params.problem.dims;
  if (!find_block<Config, Config::kFlexible>(schedule, shared.block, [] {})) return;
  const Block& block = shared.block;
  const auto pairing = [&] { return schedule.pairing<Config::kFlexible>(block); };
  WarpRows<Config>& rows = shared.rows[threadIdx.x / 32];
  rows.find(block, false, pairing());

  const auto keys_at = [&](int position) {
    return position >= block.span.origin
               ? TileSource{0, tile_at<Config>(block, position).col, block.band.cols}
               : TileSource{};
  };
  auto stream =
      open_stream<Config>(tiles_of<Config, Config::kDims.qk>(shared.k, params.k, dims.qk, params, block),
                          tiles_of<Config, Config::kDims.v>(shared.v, params.v, dims.v, params, block),
                          keys_at(block.span.last(kCols)));
  typename Shared::Queries queries(shared.q);
  queries.load(params.q, dims.qk, {block.row_origin, block.head, slice * Config::kDims.qk},
               {0, block.first_row, block.band.rows}, pairing());

  Fragment<kWarpRows, Config::kDims.v> out;
  out.clear();
  OnlineSoftmax<kWarpRows / 8> softmax;
  softmax.clear();
  using Legs = EarlierLegs<kWarpRows, Config::kDims.v>;
  typename Legs::Storage legs_storage;

  const auto step = [&](int position) {
    const Tile tile = tile_at<Config>(block, position);
    const bool visible = rows.sees(tile);
    PackedFragment<Config::kType, kWarpRows, kCols> weights;
    Correction<kWarpRows / 8> correction;

    stream.wait_for_first(keys_at(position), keys_at(position - kCols));
    if (visible) {
      Fragment<kWarpRows, kCols> scores;
      multiply<Config>(scores, queries, shared.k[stream.stage()], dims.qk);
      shared.partial.add_other_slice(scores, shared);
      const auto own =
          rows.template part_of<true>(tile, params.options, schedule.mask, block, block.head, pairing());
      apply_options<Config::kTier>(scores, own);
      correction = softmax.update(scores, params.scale.base2);
      pack_weights<Config::kTier>(weights, scores, own);
    }

    stream.wait_for_second();
    stream.replace_first(keys_at(position - kCols));
    if (visible) {
      if (correction.needed) correction.apply(out);
      accumulate<Config>(out, weights, shared.v[stream.stage()], dims.v);
    }
  };

  // There is no register for anything but the position.
  for (int position = block.span.last(kCols); position >= block.span.origin;) {
    const auto tiles_left = [&] {
      return static_cast<unsigned>(position + kCols - block.span.origin) / kCols;
    };
    do {
      step(position);
      position -= kCols;
    } while (tiles_left() % kLegTiles != 0);
    Legs legs(tiles_left() + kLegTiles < block.span.count);
    legs.end_leg(legs_storage, out, softmax, params.scale.base2, tiles_left() == 0);
  }
  stream.close();
  store_forward_results<Config::kType, Config::kFlexible>(out, softmax, params, block, pairing(),
                                                          rows.first(block, pairing()), slice);
}

}  // namespace flash_ext::attention::mma
