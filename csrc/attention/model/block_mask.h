// A mask of square blocks of scores. It is read where it lies, and never expanded.
#pragma once

#include <cstdint>

#include "common/integer.h"

namespace flash_ext::attention {

// Each block has a state: hidden, visible, or kFirstPartial plus the index of its bits.
struct BlockMask {
  static constexpr int kHidden = 0, kVisible = 1, kFirstPartial = 2;
  static constexpr int kRun = 64;  // columns whose bits share a word

  // (batch, head, query block, key block); int32 if there are partial blocks, and else bool. Strides count
  // entries, and are 0 along a broadcast axis.
  const void* states;
  int64_t batch_stride, head_stride, query_stride, key_stride;
  const uint64_t* partial;  // (index, as it is or transposed, row, run of columns)
  int last_partial;
  int size_log2;

  FLASH_EXT_HOST_DEVICE int state_at(int batch, int head, int query, int key) const {
    const int64_t index = batch * batch_stride + head * head_stride + (query >> size_log2) * query_stride +
                          (key >> size_log2) * key_stride;
    return partial != nullptr ? static_cast<const int*>(states)[index]
                              : static_cast<const uint8_t*>(states)[index] != 0;
  }

  // A bit for each column of the run that `col` lies in.
  template <bool kRowsAreQueries>
  FLASH_EXT_HOST_DEVICE uint64_t run_at(int batch, int head, int row, int col) const {
    const int state = kRowsAreQueries ? state_at(batch, head, row, col) : state_at(batch, head, col, row);
    if (state < kFirstPartial) return state == kVisible ? ~uint64_t{0} : 0;
    const int last = (1 << size_log2) - 1;
    const int64_t matrix = 2 * int64_t{min_of(state - kFirstPartial, last_partial)} + !kRowsAreQueries;
    return partial[(matrix << 2 * size_log2) / kRun + (((row & last) << size_log2) + (col & last)) / kRun];
  }

  FLASH_EXT_HOST_DEVICE bool shows(int batch, int head, int query, int key) const {
    return run_at<true>(batch, head, query, key) >> key % kRun & 1;
  }
};

}  // namespace flash_ext::attention
