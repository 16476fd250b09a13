// Loads tiles from a KV cache, on the producer's request. One warp loads the keys, and another the values.
//
// A tile is made of pieces, each of which TMA loads if it lies in one page and its sequence sees all of it.
// Any other piece is copied row by row, with zeros for the slots that no query sees, since those may hold NaN
// or have no page. The pages of the rest have been checked.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "attention/sm90/forward_shared.cuh"

namespace flash_ext::attention::sm90 {

inline constexpr int kPieceRows = 16;

template <class Tile, int kStages, int kSlices>
struct CacheLoader {
  static constexpr int kPieces = Tile::kHeight / kPieceRows;
  static constexpr int kGroups = ceil_div(Tile::kHeight, 32);  // of a row for each lane
  // Its pieces have too many boxes to keep up with memory. So a tile that lies in one page is loaded as a
  // whole, through the map that the values do not need.
  static constexpr bool kIsLatent = Tile::kWidth > kWidestSlice;

  const ForwardArgs& args;
  const CUtensorMap& map;
  const HalfTensor& tensor;
  const int& width;
  Tile (&tiles)[kStages];
  RingBarriers<kStages>& ring;
  const Pages& pages = args.params.cache.pages;
  const int lane = threadIdx.x % 32;
  RingWriter<kStages> writer;

  FLASH_EXT_DEVICE void run(TileRequests& requests) {
    for (RingReader<TileRequests::kCount> reader;; reader.release(requests.ring), writer.advance()) {
      reader.wait(requests.ring);
      const TileRequest request = requests.stages[reader.stage];
      if (request.head < 0) break;
      load_tile(request);
    }
  }

 private:
  // The first lanes look after a piece each.
  FLASH_EXT_DEVICE void load_tile(const TileRequest& request) {
    const int row = lane * kPieceRows;
    bool whole = lane < kPieces && request.seen.holds({row, row + kPieceRows});
    const Place first = whole ? pages.place_of(request.sequence, request.first_slot + row) : Place{};
    whole &= first.row + kPieceRows <= pages.page_size();
    const unsigned broken = __ballot_sync(kWholeWarp, lane < kPieces && !whole);
    int pages_of_rows[kGroups] = {};
    if (broken != 0) find_pages(request, pages_of_rows);

    const TileAddress from{first.page, request.head, first.row, own_slice<kSlices>()};
    const bool at_once = kIsLatent && broken == 0 &&
                         __shfl_sync(kWholeWarp, first.row, 0) + Tile::kHeight <= pages.page_size();

    writer.acquire(ring);
    Barrier& landed = ring.full[writer.stage];
    if (at_once ? lane == 0 : whole)
      load_rows(tiles[writer.stage], row, at_once ? args.v : map, from, landed, args.eviction);
    if (broken != 0) {
      copy_pieces(request, broken, pages_of_rows);
      // Unlike TMA's, these bytes need a fence before the products may read them.
      cute::cp_async_fence();
      cute::cp_async_wait<0>();
      finish_shared_accesses();
    }
    __syncwarp();
    if (cute::elect_one_sync()) writer.expect(ring, (kPieces - __popc(broken)) * (Tile::kBytes / kPieces));
  }

  FLASH_EXT_DEVICE void find_pages(const TileRequest& request, int (&pages_of_rows)[kGroups]) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int row = group * 32 + lane;
      if (request.seen.holds({row, row + 1}))
        pages_of_rows[group] = pages.place_of(request.sequence, request.first_slot + row).page;
    }
  }

  // `broken` has a bit for each piece.
  FLASH_EXT_DEVICE void copy_pieces(const TileRequest& request, unsigned broken,
                                    int (&pages_of_rows)[kGroups]) {
#pragma unroll 1
    for (int first_row = 0; broken != 0; first_row += 32, broken >>= 2) {
      const int row = first_row + lane;
      const Place place{pages_of_rows[0], pages.find(request.sequence, request.first_slot + row).row};
      const uint16_t* const own_row = row_at(tensor, place, request.head);
#pragma unroll 1
      for (int piece = 0; piece < 2; ++piece) {
        if (broken >> piece & 1) copy_piece(first_row, piece * kPieceRows, own_row, request.seen);
      }
#pragma unroll
      for (int group = 1; group < kGroups; ++group) pages_of_rows[group - 1] = pages_of_rows[group];
    }
  }

  // The lanes from `first_lane` on know where its rows are. Adjacent lanes copy one row of a panel.
  FLASH_EXT_DEVICE void copy_piece(int group_row, int first_lane, const uint16_t* own_row, Range seen) {
    constexpr int kLanesPerRow = Tile::kPanelWidth / 8;
    const int own_col = lane % kLanesPerRow * 8;
#pragma unroll
    for (int step = 0; step < kPieceRows; step += 32 / kLanesPerRow) {
      const int owner = first_lane + step + lane / kLanesPerRow, row = group_row + owner;
      const auto* const source = reinterpret_cast<const uint16_t*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(own_row), owner));
#pragma unroll
      for (int col = 0; col < Tile::kWidth; col += Tile::kPanelWidth) {
        const int channel = own_col + channel_of<Tile>(col, own_slice<kSlices>());
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(
            reinterpret_cast<const cute::uint128_t&>(source[channel]),
            tiles[writer.stage].piece_in_panel(row, own_col, col),
            seen.holds({row, row + 1}) & (channel < width));
      }
    }
  }
};

// The producer's other warps, which have work only with a cache.
template <class Config>
struct CacheLoaders {
  using Shared = ForwardShared<Config>;

  const ForwardArgs& args;
  Shared& shared;

  FLASH_EXT_DEVICE void run(int warp) {
    const ForwardParams& params = args.params;
    if (params.problem.source != KeySource::kCache) return;
    if (warp == 1) {
      CacheLoader<typename Shared::KTile, Config::kTiles.qk_stages, Config::kTiles.slices>{
          args, args.k, params.k, params.problem.dims.qk, shared.k, shared.k_ring}
          .run(shared.requests);
    } else if constexpr (!Shared::kValuesInKeys) {
      CacheLoader<typename Shared::VTile, Config::kTiles.v_stages, Config::kTiles.slices>{
          args, args.v, params.v, params.problem.dims.v, shared.v, shared.v_ring}
          .run(shared.requests);
    }
  }
};

}  // namespace flash_ext::attention::sm90
