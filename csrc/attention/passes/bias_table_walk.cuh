// For the passes that fill a BiasTable or read sums in its order. A warp takes a block of 16 x 16 entries.
#pragma once

#include "attention/model/options.h"
#include "common/fragment.cuh"

namespace flash_ext::attention {

struct TableBlock {
  static constexpr int kWarps = 8;  // of a CTA

  const BiasTable& table;
  const int index = blockIdx.x * kWarps + threadIdx.x / 32;
  const int matrix = index / table.col_blocks / table.row_blocks;
  const FragmentCoords coords = FragmentCoords::of_warp(16 * (index / table.col_blocks % table.row_blocks),
                                                        16 * (index % table.col_blocks));

  FLASH_EXT_DEVICE bool exists() const { return index < table.blocks(); }

  // Where the block's matrix starts in a bias or its gradient.
  FLASH_EXT_DEVICE int64_t start_in(const ScoreTensor& tensor) const {
    return matrix / table.heads * tensor.batch_stride + matrix % table.heads * tensor.head_stride;
  }

  // This lane's entries of rows 0 and 1, in columns 2 * half and the next.
  FLASH_EXT_DEVICE float4& own(float* data, int half) const {
    return reinterpret_cast<float4*>(data + index * BiasTable::kBlockEntries)[32 * half + threadIdx.x % 32];
  }
};

}  // namespace flash_ext::attention
