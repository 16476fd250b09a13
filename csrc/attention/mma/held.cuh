// An operand of the block of rows that a CTA holds. Each warp uses its own rows of it, as a left operand.
#pragma once

#include "attention/mma/copy.cuh"
#include "attention/mma/warp_rows.cuh"
#include "attention/tile/store.cuh"

namespace flash_ext::attention::mma {

// Read again at every step, and first after the step's barrier.
template <class Config, int kWidth, Layout kLayout = Layout::kSwizzled>
class HeldInShared {
 public:
  using Storage = SharedTile<Config::kTiles.rows(), kWidth, kLayout>;

  FLASH_EXT_DEVICE explicit HeldInShared(Storage& tile) : tile_(tile) {}

  FLASH_EXT_DEVICE void load(const HalfTensor& tensor, int width, Head head, const TileSource& source) {
    TileCopy<Config, Storage> copy(tensor, width, head);
    copy.start(tile_, source);
    copy.finish(tile_);
  }

  FLASH_EXT_DEVICE void load(const HalfTensor& tensor, int width, Head head, const TileSource& source,
                             Pairing pairing) {
    TileCopy<Config, Storage> copy(tensor, width, head);
    copy.gather(tile_, [&](int row) { return held_row(tensor, head, source, pairing, row); });
    copy.finish(tile_);
  }

  FLASH_EXT_DEVICE void read(Operand& block, int row, int col) const {
    tile_.read_left(block, WarpRows<Config>::in_block(), row, col);
  }

 private:
  Storage& tile_;
};

// Comes straight from global memory, and so takes no shared memory at all.
template <class Config, int kWidth>
class HeldInRegisters {
 public:
  struct Storage {};

  HeldInRegisters() = default;
  FLASH_EXT_DEVICE explicit HeldInRegisters(Storage&) {}

  FLASH_EXT_DEVICE void load(const HalfTensor& tensor, int width, Head head, const TileSource& source,
                             Pairing pairing = {}) {
    const auto coords = FragmentCoords::of_warp(WarpRows<Config>::in_block(), 0);
    const int own_col = threadIdx.x % 4 * kPieceWidth;
#pragma unroll
    for (int r = 0; r < kHeight / 8; ++r) {
      const uint16_t* const start = held_row(tensor, head, source, pairing, coords.row(r));
      const uint16_t* const row = start + own_col;
      const int cols_left = start != nullptr ? width - head.first_channel - own_col : 0;
      uint4 pieces[kWidth / 32];
#pragma unroll
      for (int span = 0; span < kWidth / 32; ++span) {
        pieces[span] = span * 32 < cols_left ? *reinterpret_cast<const uint4*>(row + span * 32) : uint4{};
      }
#pragma unroll
      for (int span = 0; span < kWidth / 32; ++span) {
        // The transpose that turns a fragment into adjacent bytes also turns them back.
        const uint4 words = gather_adjacent(pieces[span].x, pieces[span].y, pieces[span].z, pieces[span].w);
        Operand* const pair = &fragment_.blocks[r / 2][span * 2];
        pair[0][r % 2] = words.x;
        pair[0][r % 2 + 2] = words.y;
        pair[1][r % 2] = words.z;
        pair[1][r % 2 + 2] = words.w;
      }
    }
  }

  FLASH_EXT_DEVICE void read(Operand& block, int row, int col) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) block[word] = fragment_.blocks[row / 16][col / 16][word];
  }

 private:
  static constexpr int kHeight = Config::kTiles.warp_rows;

  PackedFragment<Config::kType, kHeight, kWidth> fragment_;
};

// The first channels in registers and the rest in shared memory, where neither has room for all.
template <class Config, int kWidth, int kInRegisters, Layout kLayout>
class HeldInBoth {
 public:
  using Rest = HeldInShared<Config, kWidth - kInRegisters, kLayout>;
  using Storage = typename Rest::Storage;

  FLASH_EXT_DEVICE explicit HeldInBoth(Storage& tile) : rest_(tile) {}

  template <class... MaybePairing>
  FLASH_EXT_DEVICE void load(const HalfTensor& tensor, int width, Head head, const TileSource& source,
                             MaybePairing... pairing) {
    const Head later{head.origin, head.index, head.first_channel + kInRegisters};
    rest_.load(tensor, width, later, source, pairing...);
    first_.load(tensor, width, head, source, pairing...);
  }

  FLASH_EXT_DEVICE void read(Operand& block, int row, int col) const {
    col < kInRegisters ? first_.read(block, row, col) : rest_.read(block, row, col - kInRegisters);
  }

 private:
  static_assert(kInRegisters % 32 == 0);

  HeldInRegisters<Config, kInRegisters> first_;
  Rest rest_;
};

// kInRegisters counts channels.
template <class Config, int kWidth, int kInRegisters, Layout kLayout = Layout::kSwizzled>
using Held = std::conditional_t<kInRegisters == 0, HeldInShared<Config, kWidth, kLayout>,
                                std::conditional_t<kInRegisters == kWidth, HeldInRegisters<Config, kWidth>,
                                                   HeldInBoth<Config, kWidth, kInRegisters, kLayout>>>;

}  // namespace flash_ext::attention::mma
