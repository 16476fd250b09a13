// Copies between global and shared memory that one thread starts. A barrier counts the bytes of a load.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "attention/sm90/tensor_map.h"
#include "attention/tile/score_gradient.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/shared_tile.cuh"

namespace flash_ext::attention::sm90 {

using Eviction = cute::TMA::CacheHintSm90;

template <class Tile>
constexpr Box box_of(int pair_shift = 0) {
  const int heads = min_of(1 << pair_shift, int{Tile::kHeight});
  return {Tile::kHeight / heads, Tile::kPanelWidth, heads};
}

FLASH_EXT_DEVICE void load_box(void* destination, const CUtensorMap& map, Barrier& barrier, int batch,
                               int head, int row, int col, Eviction eviction = Eviction::EVICT_NORMAL) {
  cute::SM90_TMA_LOAD_5D::copy(&map, reinterpret_cast<uint64_t*>(&barrier), static_cast<uint64_t>(eviction),
                               destination, col, row, head, batch, int{kWrapIndex});
}

// The channel that a tile has in this column. A slice of a latent key starts with its slice of the values,
// and ends with a share of the other channels.
template <class Tile>
FLASH_EXT_DEVICE int channel_of(int col, int slice) {
  if (col < kWidestSlice) return slice * kWidestSlice + col;
  return kWidestSlice + slice * (Tile::kWidth - kWidestSlice) + col;
}

// The rows of one box, which go to the tile's rows from `first_row` on. That is a multiple of 8.
template <class Tile>
FLASH_EXT_DEVICE void load_rows(Tile& tile, int first_row, const CUtensorMap& map, TileAddress from,
                                Barrier& barrier, Eviction eviction = Eviction::EVICT_NORMAL) {
#pragma unroll
  for (int col = 0; col < Tile::kWidth; col += Tile::kPanelWidth) {
    load_box(&tile.elements[col * Tile::kHeight + first_row * Tile::kPanelWidth], map, barrier, from.batch,
             from.head, from.row, channel_of<Tile>(col, from.slice), eviction);
  }
}

template <DType kType, int kHeight, int kWidth, int kPanelWidth>
FLASH_EXT_DEVICE void load(SharedTile<kType, kHeight, kWidth, kPanelWidth>& tile, const CUtensorMap& map,
                           TileAddress from, Barrier& barrier) {
  load_rows(tile, 0, map, from, barrier);
}

template <int kQueries>
FLASH_EXT_DEVICE void load(TermTile<kQueries>& tile, const CUtensorMap& map, TileAddress from,
                           Barrier& barrier) {
  load_box(tile.planes, map, barrier, from.batch, from.head, 0, from.row);
}

// A plain copy, of something that lies in global memory as it is wanted here.
template <class Place, class Record>
FLASH_EXT_DEVICE void load(Place& place, const Record& source, Barrier& barrier) {
  static_assert(sizeof(Record) % 16 == 0 && sizeof(Record) <= sizeof(Place));
  cute::SM90_BULK_COPY_G2S::copy(&source, reinterpret_cast<uint64_t*>(&barrier), &place, sizeof(Record));
}

// Leaves out what lies past the tensor's end. The first row must not be negative.
template <DType kType, int kHeight, int kWidth>
FLASH_EXT_DEVICE void store(const SharedTile<kType, kHeight, kWidth>& tile, const CUtensorMap& map,
                            TileAddress to) {
#pragma unroll
  for (int col = 0; col < kWidth; col += tile.kPanelWidth) {
    cute::SM90_TMA_STORE_5D::copy(&map, &tile.elements[col * kHeight], col, to.row, to.head, to.batch,
                                  int{kWrapIndex});
  }
  cute::tma_store_arrive();
}

// Brings a tile into L2 while its place in shared memory is still taken.
template <class Tile>
FLASH_EXT_DEVICE void prefetch(const CUtensorMap& map, TileAddress from) {
#pragma unroll
  for (int col = 0; col < Tile::kWidth; col += Tile::kPanelWidth) {
    cute::SM90_TMA_LOAD_5D::PREFETCH::copy(&map, channel_of<Tile>(col, from.slice), from.row, from.head,
                                           from.batch, int{kWrapIndex});
  }
}

}  // namespace flash_ext::attention::sm90
