// Where forward's tiles of keys and values come from. A source offers:
//
//   for_each_block   calls prepare(block) in one thread, and then visit(block, slot) in all that produce
//   leads            whether this thread is the one that hands over the queries
//   locate           where a block's tile lies, for its keys and its values alike
//   fill             the next stage of a ring with that tile, once the stage is free
//   close            before the producer ends
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "attention/sm90/forward_shared.cuh"

namespace flash_ext::attention::sm90 {

// The keys or the values.
struct StreamedOperand {
  const CUtensorMap& map;
  const HalfTensor& tensor;
  const int& width;
};

// One thread produces, and TMA loads each tile whole.
template <class Config>
struct TensorSource {
  using Location = TileAddress;

  const ForwardArgs& args;

  template <class Ring, class Prepare, class Visit>
  FLASH_EXT_DEVICE void for_each_block(Ring& ring, Prepare prepare, Visit visit) const {
    sm90::for_each_block<Config, true>(args.schedule, ring, [&](Block& block, int slot) {
      prepare(block);
      visit(block, slot);
      return true;
    });
  }

  FLASH_EXT_DEVICE bool leads() const { return true; }

  FLASH_EXT_DEVICE Location locate(const Block& block, int col) const {
    return args.keys.address(block.col_origin, block.band.cols, block.kv_head, col);
  }

  // It calls `describe` in the free stage, for what the consumers are to see together with the tile.
  template <class Tile, int kStages, class Describe>
  FLASH_EXT_DEVICE void fill(Tile& tile, RingBarriers<kStages>& ring, const RingWriter<kStages>& writer,
                             const StreamedOperand& operand, Location from, Describe describe) const {
    writer.acquire(ring);
    describe();
    load(tile, operand.map, from, writer.expect(ring, Tile::kBytes));
  }

  FLASH_EXT_DEVICE void close() const {}
};

// The rows of a cache's tensor map that one load takes.
inline constexpr int kPieceRows = 16;

// A warpgroup produces, and its warps share out a tile's pieces. TMA loads a piece that lies in one page, if
// the sequence sees all of it. Any other is copied row by row, with zeros for the slots that no query
// sees, since those may hold NaN or have no page. The pages of the rest have been checked.
template <class Config>
struct CacheSource {
  static constexpr int kWarps = 4;

  struct Location {
    const Block* block;
    int col;
    Place piece;  // where this lane's starts, with a negative page if TMA cannot load it
  };

  const ForwardArgs& args;

  template <class Ring, class Prepare, class Visit>
  FLASH_EXT_DEVICE void for_each_block(Ring& ring, Prepare prepare, Visit visit) const {
    for_each_block_as_warpgroup<Config>(args.schedule, ring, prepare, visit);
  }

  FLASH_EXT_DEVICE bool leads() const { return is_first_producer(); }

  FLASH_EXT_DEVICE Location locate(const Block& block, int col) const {
    const Pages& pages = args.params.cache.pages;
    const int key = col + piece_row(threadIdx.x % 32);
    Place piece{-1, 0};
    if (has_piece() && block.ranges.seen.holds({key, key + kPieceRows})) {
      const Place first = pages.place_of(block.sequence, block.col_origin + key);
      if (first.row + kPieceRows <= pages.page_size()) piece = first;
    }
    return {&block, col, piece};
  }

  // A cache has no dense mask, and so nothing to describe.
  template <class Tile, int kStages, class Describe>
  FLASH_EXT_DEVICE void fill(Tile& tile, RingBarriers<kStages>& ring, const RingWriter<kStages>& writer,
                             const StreamedOperand& operand, const Location& from, Describe) const {
    const int head = from.block->kv_head;
    Barrier& landed = ring.full[writer.stage];
    writer.acquire(ring);
    if (from.piece.page >= 0) {
      landed.expect_transaction(kPieceRows * Tile::kBytes / Tile::kHeight);
      load_rows(tile, piece_row(threadIdx.x % 32), operand.map, {from.piece.page, head, from.piece.row},
                landed);
    }
    if (unsigned lanes = __ballot_sync(kWholeWarp, has_piece() && from.piece.page < 0); lanes != 0) {
#pragma unroll 1
      for (; lanes != 0; lanes &= lanes - 1) copy_piece(tile, piece_row(__ffs(lanes) - 1), operand, from);
      cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<uint64_t*>(&landed));
    }
    // The consumers wait for every warp's arrival, and for the loads and copies that it announced before.
    keep_accesses_in_place();
    arrive_as_warp(landed);
  }

  FLASH_EXT_DEVICE void close() const { cute::cp_async_wait<0>(); }

 private:
  // A warp's first lanes look after a piece each.
  static FLASH_EXT_DEVICE int piece_row(int lane) { return (lane * kWarps + threadIdx.x / 32) * kPieceRows; }
  static FLASH_EXT_DEVICE bool has_piece() { return piece_row(threadIdx.x % 32) < Config::kTiles.cols; }

  // Adjacent lanes take one row of a panel.
  template <class Tile>
  FLASH_EXT_DEVICE void copy_piece(Tile& tile, int first_row, const StreamedOperand& operand,
                                   const Location& from) const {
    constexpr int kLanesPerRow = Tile::kPanelWidth / 8, kRowsAtOnce = 32 / kLanesPerRow;
    const Block& block = *from.block;
    const int own_col = threadIdx.x % kLanesPerRow * 8;
#pragma unroll 1
    for (int step = 0; step < kPieceRows; step += kRowsAtOnce) {
      const int row = first_row + step + threadIdx.x % 32 / kLanesPerRow;
      const int key = from.col + row;
      const bool seen = block.ranges.seen.holds({key, key + 1});
      const Place place =
          seen ? args.params.cache.pages.place_of(block.sequence, block.col_origin + key) : Place{};
      const uint16_t* const source = row_at(operand.tensor, place, block.kv_head) + own_col;
#pragma unroll
      for (int col = 0; col < Tile::kWidth; col += Tile::kPanelWidth) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(
            reinterpret_cast<const cute::uint128_t&>(source[col]), tile.piece_in_panel(row, own_col, col),
            seen && own_col + col < operand.width);
      }
    }
  }
};

template <class Config>
using SourceOf =
    std::conditional_t<Config::kSource == KeySource::kCache, CacheSource<Config>, TensorSource<Config>>;

}  // namespace flash_ext::attention::sm90
