// A call's masks in the form that one launch reads: which of its tiles are not empty, and the bits of those
// that a dense mask hides in part.
#pragma once

#include "attention/model/block.h"

namespace flash_ext::attention {

// A thread's columns of a tile, a bit each, take a word of this many bytes.
constexpr int mask_word_bytes(int tile_cols) { return tile_cols <= 32 ? 1 : tile_cols <= 64 ? 2 : 4; }

struct MaskBits {
  static constexpr int kWordsPerRow = 4;  // one for each of the threads that share it

  char* data;  // (batch, query head, tile, row, word); none if the dense mask is the same in every column
  int batches, heads, tiles, rows;  // Each is 1 along an axis that the mask is broadcast over.

  int64_t words() const { return int64_t{batches} * heads * tiles * rows * kWordsPerRow; }

  FLASH_EXT_HOST_DEVICE int64_t first_word(int batch, int head, int tile) const {
    const unsigned matrix = min_of(batch, batches - 1) * heads + min_of(head, heads - 1);
    return (uint64_t{matrix} * static_cast<unsigned>(tiles) + tile) * static_cast<unsigned>(rows) *
           kWordsPerRow;
  }

  // From there. A row of padding counts as the nearest real one.
  FLASH_EXT_HOST_DEVICE unsigned word_of(int row, unsigned thread) const {
    return static_cast<unsigned>(clamped(row, 0, rows - 1)) * kWordsPerRow + thread % kWordsPerRow;
  }
};

struct MaskTable {
  // Each block of rows has a record. Its tiles that are not empty take the positions from that of the first
  // one on. The record holds, for each tile and the end, the index of the first such position not before it;
  // then their gaps (see TileGaps); then the bounds of the first run of positions whose tiles are full.
  int* data;
  MaskBits bits;

  // Each is 1 along an axis that all masks are broadcast over. A block that meets several query heads
  // has one record for their whole group, so there `heads` counts KV heads.
  int batches, heads, blocks, tiles;
  bool varies_along_cols;

  FLASH_EXT_HOST_DEVICE int64_t records() const { return int64_t{batches} * heads * blocks; }
  FLASH_EXT_HOST_DEVICE int record_size() const { return 2 * tiles + 3; }

  FLASH_EXT_HOST_DEVICE int* record(int batch, int head, int block) const {
    const int index =
        (min_of(batch, batches - 1) * heads + min_of(head, heads - 1)) * blocks + min_of(block, blocks - 1);
    return data + int64_t{index} * record_size();
  }
};

}  // namespace flash_ext::attention
