// Writes fragments from registers straight to global memory.
#pragma once

#include "attention/model/block.h"
#include "attention/model/workspace.h"
#include "attention/tile/fragment.cuh"
#include "attention/tile/residual.cuh"
#include "attention/tile/softmax.cuh"

namespace flash_ext::attention {

// The part of a head that a warp writes. Whatever lies outside `rows` x `cols` is padding.
struct Destination {
  int origin;
  int head;
  int warp_row;
  int rows;
  int cols;  // a multiple of 8

  // The compiler does not know this for threadIdx.x % 32, so it keeps nothing for it through a main loop.
  static FLASH_EXT_DEVICE int lane() {
    int result;
    asm("mov.u32 %0, %%laneid;" : "=r"(result));
    return result;
  }

  FLASH_EXT_DEVICE FragmentCoords coords() const { return FragmentCoords::of_warp(warp_row, 0, lane() & 31); }

  FLASH_EXT_DEVICE bool has_row(int row) const {
    return static_cast<unsigned>(row) < static_cast<unsigned>(rows);
  }
};

// Transposes 4 x 4 words among the threads of a row, so that each holds 16 adjacent bytes.
FLASH_EXT_DEVICE uint4 gather_adjacent(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const auto exchange = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = Destination::lane() & distance;
    const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(a, b, 1);
  exchange(c, d, 1);
  exchange(a, c, 2);
  exchange(b, d, 2);
  return {a, b, c, d};
}

template <DType kType, int kHeight, int kWidth>
FLASH_EXT_DEVICE void store_rounded(const Fragment<kHeight, kWidth>& values, const HalfTensor& tensor,
                                    const Destination& to) {
  static_assert(kWidth % 32 == 0);
  const auto coords = to.coords();
  const int first_col = coords.first_col * 4;
#pragma unroll
  for (int r = 0; r < values.kRows; ++r) {
    uint16_t* const row = tensor.at(to.origin, to.head, coords.row(r)) + first_col;
    const int cols_left = to.has_row(coords.row(r)) ? to.cols - first_col : 0;
    const auto word = [&](int c) { return pack_pair<kType>(values(r, c), values(r, c + 1)); };
#pragma unroll
    for (int col = 0; col < kWidth; col += 32) {
      const int c = col / 4;
      const uint4 piece = gather_adjacent(word(c), word(c + 2), word(c + 4), word(c + 6));
      if (col < cols_left) *reinterpret_cast<uint4*>(row + col) = piece;
    }
  }
}

template <int kHeight, int kWidth>
FLASH_EXT_DEVICE void store_exact(const Fragment<kHeight, kWidth>& values, const HeadTensor<float>& tensor,
                                  const Destination& to) {
  const auto coords = to.coords();
#pragma unroll
  for (int r = 0; r < values.kRows; ++r) {
    float* const row = tensor.at(to.origin, to.head, coords.row(r)) + coords.first_col;
    const int cols_left = to.has_row(coords.row(r)) ? to.cols : 0;
#pragma unroll
    for (int c = 0; c < values.kCols; c += 2) {
      const int col = coords.col_step(c);
      if (col < cols_left) *reinterpret_cast<float2*>(row + col) = {values(r, c), values(r, c + 1)};
    }
  }
}

template <DType kType, int kHeight, int kWidth>
FLASH_EXT_DEVICE void store_residual(const Fragment<kHeight, kWidth>& out, const Params& params,
                                     const Destination& to) {
  const auto coords = to.coords();
  uint2* group = residual_of(params, to.origin, to.head, coords.row(0), coords.first_col / 2);
#pragma unroll
  for (int col = 0; col < kWidth; col += kResidualGroup, group += residual_group_stride(params.problem)) {
#pragma unroll
    for (int r = 0; r < out.kRows; ++r) {
      const uint2 bytes{residual_word<kType>(out, r, col / 4), residual_word<kType>(out, r, col / 4 + 4)};
      if (col < to.cols && to.has_row(coords.row(r))) __stcs(group + r * 8 * kResidualRowStride, bytes);
    }
  }
}

// The usual way out for a rounded result. A kernel may bring another.
template <DType kType>
struct DirectStore {
  template <class Values>
  FLASH_EXT_DEVICE void operator()(const Values& values, const HalfTensor& tensor,
                                   const Destination& to) const {
    store_rounded<kType>(values, tensor, to);
  }
};

inline constexpr int kNoSplit = -1;

// Writes a warp's rows of a gradient, times `factor`. `split` says which partial sum, if there are several.
template <DType kType, int kHeight, int kWidth, class Store = DirectStore<kType>>
FLASH_EXT_DEVICE void store_gradient(Fragment<kHeight, kWidth>& values, float factor,
                                     const GradientTensor& tensor, const Block& block, int head, int warp_row,
                                     int split, Store store = {}) {
  const Destination to{block.row_origin, head, warp_row, block.band.rows, tensor.width};
  if (block.band.is_wrong()) factor = NAN;
  values.for_each([&](float& x, int, int) { x *= factor; });
  if (split == kNoSplit || tensor.partials.data == nullptr) {
    store(values, tensor.rounded, to);
  } else {
    HeadTensor<float> partial = tensor.partials;
    partial.data += split * tensor.split_stride;
    store_exact(values, partial, to);
  }
  __syncwarp();  // Without it ptxas takes the caller's loop for divergent and gives up its uniform registers.
}

// Normalizes a warp's rows of the output and writes them, with everything else that forward returns.
template <DType kType, int kHeight, int kWidth, class Store = DirectStore<kType>>
FLASH_EXT_DEVICE void store_forward_results(Fragment<kHeight, kWidth>& out,
                                            OnlineSoftmax<kHeight / 8>& softmax, const ForwardParams& params,
                                            const Block& block, int head, int warp_row, Store store = {}) {
  const Problem& problem = params.problem;
  const Destination to{block.row_origin, head, warp_row, block.band.rows, problem.dims.v};
  for (float& sum : softmax.sum) sum = block.band.is_wrong() ? NAN : sum;
  auto factors = softmax.finish();
  const Sinks& sinks = params.options.sinks;
  float sink = -INFINITY;
  if (sinks.data != nullptr && block.sequence >= 0 && block.sequence < problem.sequences) {
    sink = load_element(sinks.data, head, sinks.dtype);
    softmax.add_sink(sink_score(sink, params.scale), params.scale.base2, factors);
  }
  for (float& factor : factors.of_row) factor *= params.options.dropout.scale;

  const auto coords = to.coords();
  // The four threads of a row have the same statistics, and each writes those of another of their rows.
  static_assert(kHeight / 8 <= 4);
  const int own = coords.first_col / 2;
  if (own < out.kRows && to.has_row(coords.row(own))) {
    const int64_t index = row_index(problem, to.origin, head, coords.row(own));
    const RowStats stats = softmax.stats(own);
    const float top = stats.max == sink_score(sink, params.scale) ? sink : stats.max * params.scale.natural;
    params.lse[index] = fmaf(stats.log2_sum, kLn2, top);
    if (params.row_stats != nullptr) params.row_stats[index] = stats;
  }
  __syncwarp();

  factors.apply(out);
  store(out, params.out, to);
  if (params.out_residual != nullptr) store_residual<kType>(out, params, to);
  __syncwarp();  // As above.
}

}  // namespace flash_ext::attention
