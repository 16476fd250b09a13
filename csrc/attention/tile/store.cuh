// Writes fragments from registers straight to global memory.
#pragma once

#include <cutlass/arch/arch.h>

#include "attention/model/block.h"
#include "attention/model/workspace.h"
#include "attention/tile/residual.cuh"
#include "attention/tile/softmax.cuh"
#include "common/fragment.cuh"

namespace flash_ext::attention {

// The part of a tensor that a warp writes. Whatever lies outside `rows` x `cols` is padding.
struct Destination {
  int origin;
  int head;
  int warp_row;
  int rows;  // queries or keys
  int cols;  // a multiple of 8
  Pairing pairing = {};
  int first_channel = 0;  // of a wide head's slice

  // The compiler does not know this for threadIdx.x % 32, so it keeps nothing for it through a main loop.
  static FLASH_EXT_DEVICE int lane() { return cutlass::arch::LaneId(); }

  FLASH_EXT_DEVICE FragmentCoords coords() const { return FragmentCoords::of_warp(warp_row, 0, lane() & 31); }

  FLASH_EXT_DEVICE int query_of(int row) const { return pairing.query_of(row); }
  FLASH_EXT_DEVICE int head_of(int row) const { return head + pairing.member_of(row); }
  FLASH_EXT_DEVICE bool has_row(int row) const {
    return (static_cast<unsigned>(query_of(row)) < static_cast<unsigned>(rows)) & !pairing.is_padding(row);
  }

  template <class Element>
  FLASH_EXT_DEVICE Element* row_in(const HeadTensor<Element>& tensor, int row) const {
    return tensor.at(origin, head_of(row), query_of(row)) + first_channel;
  }
  FLASH_EXT_DEVICE int cols_in(int row) const { return has_row(row) ? cols - first_channel : 0; }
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
    uint16_t* const row = to.row_in(tensor, coords.row(r)) + first_col;
    const int cols_left = to.has_row(coords.row(r)) ? to.cols - to.first_channel - first_col : 0;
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
    float* const row = to.row_in(tensor, coords.row(r)) + coords.first_col;
    const int cols_left = to.cols_in(coords.row(r));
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
#pragma unroll
  for (int r = 0; r < out.kRows; ++r) {
    const int row = coords.row(r), cols = to.cols_in(row);
    uint2* group = residual_of(params, to.origin, to.head_of(row), to.query_of(row), coords.first_col / 2) +
                   to.first_channel / kResidualGroup * residual_group_stride(params.problem);
#pragma unroll
    for (int col = 0; col < kWidth; col += kResidualGroup, group += residual_group_stride(params.problem)) {
      const uint2 bytes{residual_word<kType>(out, r, col / 4), residual_word<kType>(out, r, col / 4 + 4)};
      if (col < cols) __stcs(group, bytes);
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
                                     int slice, int split, Store store = {}) {
  const Destination to{block.row_origin, head, warp_row, block.band.rows, tensor.width, {}, slice * kWidth};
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

}  // namespace flash_ext::attention
