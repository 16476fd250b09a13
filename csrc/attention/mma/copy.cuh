// Copies from global to shared memory, made by a whole CTA. Whatever lies outside a tensor becomes 0.
#pragma once

#include "attention/mma/arch.cuh"
#include "attention/tile/score_gradient.cuh"

namespace flash_ext::attention::mma {

struct Head {
  int origin;
  int index;
  int first_channel = 0;  // of a wide head's slice
};

// A tile's place, counted from the head that its copy was set up for.
struct TileSource {
  int heads_on;
  int first_row;  // may be negative
  int rows;       // in the head; 0 makes a tile of zeros, and reads nothing

  FLASH_EXT_DEVICE bool has_row(int row) const {
    return static_cast<unsigned>(first_row + row) < static_cast<unsigned>(rows);
  }
};

// Where row `row` of a block starts, or null if it is padding.
FLASH_EXT_DEVICE const uint16_t* held_row(const HalfTensor& tensor, Head head, const TileSource& source,
                                          Pairing pairing, int row) {
  const int query = pairing.query_of(row);
  const uint16_t* const start =
      tensor.at(head.origin, head.index + pairing.member_of(row), source.first_row + query) +
      head.first_channel;
  return source.has_row(query) ? start : nullptr;
}

// Adjacent threads take the pieces of one row of a panel. A pass covers as many rows as the CTA can.
template <class Config, class Tile>
class TileCopy {
 public:
  FLASH_EXT_DEVICE TileCopy(const HalfTensor& tensor, int width, Head head)
      : tensor_(tensor),
        width_(width - head.first_channel),
        origin_(opaque(tensor.at(head.origin, head.index, own_row()) + (head.first_channel + own_col()))) {}

  FLASH_EXT_DEVICE void start(Tile& tile, const TileSource& source) {
    const uint16_t* row =
        origin_ + (source.heads_on * tensor_.head_stride + source.first_row * tensor_.row_stride);
    for_each_piece(tile, [&](auto& copy, char* to, int row_step, int col_step) {
      if (col_step == 0) row = opaque(row_step == 0 ? row : row + kRowsPerPass * tensor_.row_stride);
      copy.start(to, row + col_step, source.has_row(own_row() + row_step) && own_col() + col_step < width_);
    });
  }

  // For rows that lie anywhere: row_at(i) is where the tile's row i starts, or null for zeros.
  template <class RowAt>
  FLASH_EXT_DEVICE void gather(Tile& tile, RowAt row_at) {
    const uint16_t* rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows[pass] = row_at(own_row() + pass * kRowsPerPass);
    for_each_piece(tile, [&](auto& copy, char* to, int row_step, int col_step) {
      const uint16_t* const row = rows[row_step / kRowsPerPass];
      copy.start(to, row + own_col() + col_step, row != nullptr && own_col() + col_step < width_);
    });
  }

  FLASH_EXT_DEVICE void finish(Tile& tile) {
    for_each_piece(tile, [](auto& copy, char* to, int, int) { copy.finish(to); });
  }

 private:
  static constexpr int kThreadsPerRow = Tile::kPanelWidth / kPieceWidth;
  static constexpr int kRowsPerPass = Config::kTiles.threads() / kThreadsPerRow;
  static constexpr int kPasses = ceil_div(Tile::kHeight, kRowsPerPass);
  static constexpr int kPanels = Tile::kWidth / Tile::kPanelWidth;

  static FLASH_EXT_DEVICE int own_row() { return threadIdx.x / kThreadsPerRow; }
  static FLASH_EXT_DEVICE int own_col() { return threadIdx.x % kThreadsPerRow * kPieceWidth; }

  template <class Visit>
  FLASH_EXT_DEVICE void for_each_piece(Tile& tile, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row_step = pass * kRowsPerPass;
      if (row_step + kRowsPerPass > Tile::kHeight && own_row() + row_step >= Tile::kHeight) continue;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int col_step = panel * Tile::kPanelWidth;
        visit(copies_[pass][panel],
              tile.bytes + Tile::offset_of(own_row() + row_step % 8, own_col(), row_step / 8 * 8, col_step),
              row_step, col_step);
      }
    }
  }

  const HalfTensor& tensor_;
  int width_;
  const uint16_t* origin_;  // this thread's piece of a tile at row 0
  typename Config::Arch::template Copy<uint4> copies_[kPasses][kPanels];
};

// Float by float. A pass covers whole planes.
template <class Config, int kQueries>
class TermCopy {
 public:
  // `head` is the start of a head's terms.
  FLASH_EXT_DEVICE TermCopy(const HeadTensor<float>& terms, const float* const& head)
      : terms_(terms), head_(head) {}

  FLASH_EXT_DEVICE void start(TermTile<kQueries>& tile, const TileSource& source) {
    const float* const first = head_ + (source.heads_on * terms_.head_stride +
                                        own_term() * terms_.row_stride + (source.first_row + own_query()));
    for_each_float(tile, [&](auto& copy, float* to, int term_step) {
      copy.start(to, first + term_step * terms_.row_stride, source.has_row(own_query()));
    });
  }

  FLASH_EXT_DEVICE void finish(TermTile<kQueries>& tile) {
    for_each_float(tile, [](auto& copy, float* to, int) { copy.finish(to); });
  }

 private:
  static_assert(Config::kTiles.threads() % kQueries == 0);
  static constexpr int kTermsPerPass = Config::kTiles.threads() / kQueries;
  static constexpr int kPasses = ceil_div<int>(kRowTermCount, kTermsPerPass);

  static FLASH_EXT_DEVICE int own_term() { return threadIdx.x / kQueries; }
  static FLASH_EXT_DEVICE int own_query() { return threadIdx.x % kQueries; }

  template <class Visit>
  FLASH_EXT_DEVICE void for_each_float(TermTile<kQueries>& tile, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int term_step = pass * kTermsPerPass;
      if (term_step + kTermsPerPass > kRowTermCount && own_term() + term_step >= kRowTermCount) continue;
      visit(copies_[pass], &tile.planes[own_term() + term_step][own_query()], term_step);
    }
    __syncwarp();  // Or ptxas takes the caller's loop for divergent, and gives up its uniform registers.
  }

  const HeadTensor<float>& terms_;
  const float* const& head_;
  typename Config::Arch::template Copy<float> copies_[kPasses];
};

}  // namespace flash_ext::attention::mma
