// Launches a row kernel with one thread for each piece of a row.
#pragma once

#include "common/integer.h"
#include "common/launch.cuh"
#include "common/rows.h"

namespace flash_ext {

constexpr uint32_t kPieceThreads = 256;

template <class Problem>
struct InPieces : Problem {
  RowPieces pieces;
};

struct PiecePlace {
  RowIndex index;
  int column, width;
};

// For pieces of one vector. A thread past the last has a width of 0.
template <class Params>
FLASH_EXT_DEVICE PiecePlace place_of_thread(const Params& p) {
  const uint32_t id = blockIdx.x * kPieceThreads + threadIdx.x;
  const auto [row, piece] = p.pieces.per_row.divide(id);
  return {p.space.locate(row), static_cast<int>(piece) * kVectorSize,
          id < p.pieces.count ? p.space.width : 0};
}

template <auto kKernel, class Problem>
Status launch_pieces(const Problem& problem, int piece_width, cudaStream_t stream) {
  const RowPieces pieces(problem.space.count, ceil_div(problem.space.width, piece_width));
  return launch<kKernel>({ceil_div(pieces.count, kPieceThreads), kPieceThreads}, stream,
                         InPieces<Problem>{problem, pieces});
}

}  // namespace flash_ext
