// What a warp of a tile kernel writes at the end of a block: the results, or a split's part of them.
#pragma once

#include "attention/model/forward_params.h"
#include "attention/tile/store.cuh"

namespace flash_ext::attention {

// The four threads of a row have the same statistics, so each writes those of another of their rows. It calls
// write(r, row) if it has one. Slices have the same statistics too, and leave them to the first.
template <int kRows, class Write>
FLASH_EXT_DEVICE void for_own_row(const Destination& to, Write write) {
  static_assert(kRows <= 4);
  const auto coords = to.coords();
  const int own = coords.first_col / 2;
  if (own < kRows && to.first_channel == 0 && to.has_row(coords.row(own))) write(own, coords.row(own));
  __syncwarp();
}

// Indexing by a row that is not a constant would move the array out of registers.
template <int kRows>
FLASH_EXT_DEVICE float of_row(const float (&values)[kRows], int row) {
  float value = values[0];
#pragma unroll
  for (int r = 1; r < kRows; ++r) value = r == row ? values[r] : value;
  return value;
}

template <int kHeight, int kWidth>
FLASH_EXT_DEVICE void store_part(const Fragment<kHeight, kWidth>& out,
                                 const OnlineSoftmax<kHeight / 8>& softmax, const ForwardParams& params,
                                 const Block& block, Destination to) {
  const Parts& parts = params.parts;
  const Split split = block.split;
  const int heads = params.problem.heads_q;
  // From here on, queries count from the block's first, and the part's first line is the origin.
  to.warp_row -= to.pairing.first_row_of(block.first_row);
  to.rows = min(to.rows - block.first_row, parts.most_queries);
  to.origin = split.first_line + split.index * to.rows;
  if (split.index == 0 && block.head == 0 && to.warp_row == 0 && to.first_channel == 0 && to.lane() == 0) {
    parts.records[split.record] = {split.count,    to.origin,        to.origin + to.rows, to.rows,
                                   block.sequence, block.row_origin, block.first_row,     to.rows};
  }
  const HeadTensor<PartStats> stats{parts.stats, heads, 1, heads};
  for_own_row<kHeight / 8>(
      to, [&](int r, int row) { *to.row_in(stats, row) = {of_row(softmax.max, r), of_row(softmax.sum, r)}; });
  const int64_t line_stride = int64_t{heads} * to.cols;
  store_exact(out, {parts.values, line_stride, to.cols, line_stride}, to);
}

template <DType kType, int kHeight, int kWidth, class Store>
FLASH_EXT_DEVICE void store_whole(Fragment<kHeight, kWidth>& out, OnlineSoftmax<kHeight / 8>& softmax,
                                  const ForwardParams& params, const Block& block, const Destination& to,
                                  Store store) {
  constexpr int kRows = kHeight / 8;
  auto factors = softmax.normalizers();
  float sinks[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) sinks[r] = -INFINITY;
  if (params.options.sinks.data != nullptr) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      sinks[r] = sink_of(params, block.sequence, to.head_of(to.coords().row(r)));
      softmax.add_sink(r, sink_score(sinks[r], params.scale), params.scale.base2, factors);
    }
  }
  for (float& factor : factors.of_row) factor *= params.options.dropout.scale;

  // The output goes first, since a staged store's fence would wait for the other writes.
  factors.apply(out);
  store(out, params.out, to);
  for_own_row<kRows>(to, [&](int r, int row) {
    const int64_t index = row_index(params.problem, to.origin, to.head_of(row), to.query_of(row));
    const RowStats stats{of_row(softmax.max, r), __log2f(of_row(softmax.sum, r))};
    params.lse[index] = log_sum_exp(stats, of_row(sinks, r), params.scale);
    if (params.row_stats != nullptr) params.row_stats[index] = stats;
  });
  if (params.out_residual != nullptr) store_residual<kType>(out, params, to);
}

template <DType kType, bool kMaySplit, int kHeight, int kWidth, class Store = DirectStore<kType>>
FLASH_EXT_DEVICE void store_forward_results(Fragment<kHeight, kWidth>& out,
                                            OnlineSoftmax<kHeight / 8>& softmax, const ForwardParams& params,
                                            const Block& block, Pairing pairing, int warp_row, int slice,
                                            Store store = {}) {
  const Destination to{block.row_origin,      block.head, warp_row,      block.band.rows,
                       params.problem.dims.v, pairing,    slice * kWidth};
  for (float& sum : softmax.sum) sum = sum_across_row(block.band.is_wrong() ? NAN : sum);
  if (kMaySplit && uniform(block.split.count) > 1) {
    store_part(out, softmax, params, block, to);
  } else {
    store_whole<kType>(out, softmax, params, block, to, store);
  }
  __syncwarp();  // Without it ptxas takes the caller's loop for divergent and gives up its uniform registers.
}

}  // namespace flash_ext::attention
