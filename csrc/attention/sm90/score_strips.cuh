// A warpgroup's way into and out of the stored P and dS (model/stored_scores.h).
#pragma once

#include "attention/model/stored_scores.h"
#include "attention/sm90/roles.cuh"

namespace flash_ext::attention::sm90 {

// One piece, as it lies in memory: each thread's four words of its warp's 16 queries x 16 keys.
using ScorePiece = uint4[kWarpgroupThreads];
static_assert(sizeof(ScorePiece) == StoredScores::kPieceBytes &&
              kWarpgroupRows == StoredScores::kStripQueries);

// For a consumer that holds queries, whose rows are one strip of each matrix.
class StripWriter {
 public:
  FLASH_EXT_DEVICE StripWriter(const StoredScores& stored, const Problem& problem, const Chunk& chunk,
                               const Block& block, int consumer)
      : stored_(stored) {
    const int query = rows_of(block, consumer).begin;
    keys_ = StoredScores::keys_of(block.band, query);
    real_rows_ = block.band.rows - FragmentCoords::of_warp(query + row_of_warp(), 0).first_row;
    own_words_ =
        reinterpret_cast<uint4*>(stored.strip(problem, chunk, block.sequence, block.head, query, 0)) +
        threadIdx.x % kWarpgroupThreads;
  }

  // It has no branch, so products may be running. Rows of padding may hold anything, and become zeros.
  template <DType kType, int kCols>
  FLASH_EXT_DEVICE void write(int matrix, const RegisterOperand<kType, kCols>& tile, int col,
                              bool wanted) const {
    constexpr int kKeys = StoredScores::kPieceKeys;
    const int64_t first_piece = matrix * stored_.pieces_per_strip + (col - keys_.begin) / kKeys;
    const bool upper = real_rows_ > 0, lower = real_rows_ > 8;
#pragma unroll
    for (int piece = 0; piece < kCols / kKeys; ++piece) {
      const auto [a, b, c, d] = tile.blocks[0][piece];
      const int key = col + piece * kKeys;
      store_streaming(own_words_ + (first_piece + piece) * kWarpgroupThreads,
                      {upper ? a : 0, lower ? b : 0, upper ? c : 0, lower ? d : 0},
                      wanted & keys_.holds({key, key + kKeys}));
    }
  }

 private:
  // The first to leave L2, so that K and V stay there.
  static FLASH_EXT_DEVICE void store_streaming(uint4* place, uint4 words, bool wanted) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(place),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(int{wanted}));
  }

  const StoredScores& stored_;
  uint4* own_words_;  // in the first piece
  Range keys_;
  int real_rows_;  // from this thread's first
};

// For the warp that holds the piece's keys: its transpose, as a left operand.
template <DType kType>
FLASH_EXT_DEVICE void read_transposed(RegisterOperand<kType, kWarpgroupRows>& operand,
                                      const ScorePiece& piece, bool is_there) {
#pragma unroll
  for (int block = 0; block < kWarpgroupRows / 16; ++block) {
    const uint4 words = is_there ? piece[block * 32 + threadIdx.x % 32] : uint4{};
    auto& [a, b, c, d] = operand.blocks[0][block];
    // Each word is an 8 x 8 matrix. The two off the diagonal change places too.
    cute::SM75_U32x1_MOVM_T::copy(words.x, a);
    cute::SM75_U32x1_MOVM_T::copy(words.z, b);
    cute::SM75_U32x1_MOVM_T::copy(words.y, c);
    cute::SM75_U32x1_MOVM_T::copy(words.w, d);
  }
}

}  // namespace flash_ext::attention::sm90
