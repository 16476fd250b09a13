// Describes a tensor to the TMA unit, which then copies boxes of it and fills what lies outside with zeros.
//
// TMA checks bounds for each tensor, but a packed sequence must not see its neighbour's rows: 0 * NaN is NaN.
// So a packed tensor is described as a batch of overlapping windows of kMaxLength rows, of which window i
// ends at token i. A sequence is read from the window that ends where it does.
//
// Window 0 then starts far below the tensor. The map's own address cannot: TMA touches it for a box that is
// all zeros, and faults if nothing is there. A fifth axis makes the step down, by wrapping around 2^64. CUDA
// does not promise that addresses wrap, so tests/attention/test_varlen.py checks it with NaN between
// sequences.
#pragma once

#include <cuda.h>

#include "attention/model/workspace.h"
#include "common/status.h"

namespace flash_ext::attention::sm90 {

inline constexpr int kWrapIndex = 1 << 28;  // every load's place on the fifth axis

// Where a tile starts. Its rows may lie outside the tensor; when sequences are packed, only past the end.
struct TileAddress {
  int batch;
  int head;
  int row;
  int slice = 0;  // of a wide head's channels

  FLASH_EXT_HOST_DEVICE TileAddress in_slice(int index) const { return {batch, head, row, index}; }
};

// How the maps of one side, queries or keys, count its rows.
struct RowAxis {
  int rows;
  bool packed;

  FLASH_EXT_HOST_DEVICE TileAddress address(int origin, int length, int head, int row) const {
    return {packed ? origin + length : origin, head, row + rows - length};
  }
};

// For the queries and the output in forward. Where a box holds several heads they are its inner axis, as
// Pairing has it, and so the map's axes of heads and rows change places.
struct PairedAxis : RowAxis {
  bool heads_inside;

  template <bool kMayPair>
  FLASH_EXT_HOST_DEVICE PairedAxis as() const {
    return {*this, kMayPair && heads_inside};
  }

  FLASH_EXT_HOST_DEVICE TileAddress address(int origin, int length, int head, int row) const {
    const TileAddress plain = RowAxis::address(origin, length, head, row);
    return heads_inside ? TileAddress{plain.batch, plain.row, plain.head} : plain;
  }
};

// No map may be empty. Without keys it gets one row, which `address` then never reaches.
inline RowAxis row_axis(const Problem& problem, int rows) {
  return {problem.packed ? kMaxLength : max_of(rows, 1), problem.packed};
}

// The same for the row terms, whose windows end on multiples of kQueryAlignment.
FLASH_EXT_HOST_DEVICE TileAddress address_of_terms(const Problem& problem, int sequence, int origin,
                                                   int length, int head, int row) {
  if (!problem.packed) return {origin, head, row};
  length = round_up(length, kQueryAlignment);
  return {(padded_origin(problem, sequence, origin) + length) / kQueryAlignment, head,
          row + kMaxLength - length};
}

struct Box {
  int rows;
  int cols;  // 32 or 64, since each row of a box is swizzled as a whole
  int heads = 1;
};

Status describe(CUtensorMap& map, const HalfTensor& tensor, const Problem& problem, int rows, int heads,
                int width, Box box);

// The origins of a cache are its pages.
Status describe_cache(CUtensorMap& map, const HalfTensor& tensor, int pages, int page_size, int heads,
                      int width, Box box);

// A box holds every term of `queries` queries, and is not swizzled.
Status describe_terms(CUtensorMap& map, const HeadTensor<float>& terms, const Problem& problem, int queries);

}  // namespace flash_ext::attention::sm90
