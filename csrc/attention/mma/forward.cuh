// Attention forward with mma.sync, for Turing, Ampere and GPUs newer than Hopper.
//
// A CTA holds one block of queries and streams K and V past it, last keys first. Each warp owns 16 or 32 of
// the queries and runs one step for each tile that they see:
//
//     S = Q K^T     P = softmax(S)     O += P V
#pragma once

#include "attention/mma/cta.cuh"
#include "attention/mma/held.cuh"
#include "attention/mma/products.cuh"
#include "attention/mma/stream.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention::mma {

// Config gives Arch, kFamily, kType, kDims and kTiles.
template <class Config>
struct ForwardShared {
  using Queries = Held<Config, Config::kDims.qk, (Config::kTiles.held_in_registers > 0)>;
  using Keys = StreamedTiles<Config, Config::kDims.qk>;
  using Values = StreamedTiles<Config, Config::kDims.v>;

  typename Keys::Storage k;
  typename Values::Storage v;
  typename Queries::Storage q;
};

template <class Config>
__global__ void __launch_bounds__(Config::kTiles.threads(), Config::kTiles.ctas_per_sm)
    forward_kernel(const __grid_constant__ ForwardParams params, const WorkOrder order) {
  using Shared = ForwardShared<Config>;
  constexpr int kWarpRows = Config::kTiles.warp_rows;
  constexpr int kBlockRows = Config::kTiles.rows();
  constexpr int kCols = Config::kTiles.cols;
  Shared& shared = shared_memory<Config, Shared>();
  const Band& band = params.problem.band;
  const HeadDims& dims = params.problem.dims;

  const WorkItem item = order[blockIdx.x];
  const auto head_of = [&](const WorkItem& own) { return own.kv_head * order.members + own.member; };
  const Head kv_head{item.batch, item.kv_head};
  const TileSpan span = band.tiles_for({item.first_row, item.first_row + kBlockRows}, kCols);
  const auto keys_at = [&](int col) { return TileSource{0, col, col >= span.origin ? band.cols : 0}; };
  const int last_col = span.origin + (span.count - 1) * kCols;
  const WarpRows<Config> rows(band, item.first_row);

  wait_for_earlier_kernels();
  auto stream =
      open_stream<Config>(typename Shared::Keys(shared.k, params.k, dims.qk, kv_head),
                          typename Shared::Values(shared.v, params.v, dims.v, kv_head), keys_at(last_col));
  typename Shared::Queries queries(shared.q);
  queries.load(params.q, dims.qk, {item.batch, head_of(item)}, {0, item.first_row, band.rows});

  Fragment<kWarpRows, Config::kDims.v> out;
  out.clear();
  OnlineSoftmax<kWarpRows / 8> softmax;
  softmax.clear();

  for (int col = last_col; col >= span.origin; col -= kCols) {
    const bool visible = rows.sees_tile(col);
    PackedFragment<Config::kType, kWarpRows, kCols> weights;
    RowFactors<kWarpRows / 8> correction;

    stream.wait_for_first(keys_at(col), keys_at(col - kCols));
    if (visible) {
      Fragment<kWarpRows, kCols> scores;
      multiply<Config>(scores, queries, shared.k[stream.stage()], dims.qk);
      rows.mask(scores, col);
      correction = softmax.update(scores, params.scale.base2);
      weights.pack(scores);
    }

    stream.wait_for_second();
    stream.replace_first(keys_at(col - kCols));
    if (visible) {
      correction.apply(out);
      accumulate<Config>(out, weights, shared.v[stream.stage()], dims.v);
    }
  }
  stream.close();
  const WorkItem done = find_item_again(order);
  store_forward_results<Config::kType>(out, softmax, params, done.batch, head_of(done), rows.first());
}

}  // namespace flash_ext::attention::mma
