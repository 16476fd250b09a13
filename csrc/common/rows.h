// Tensors as the row kernels see them: rows of adjacent elements, anywhere in memory.
#pragma once

#include <cstdint>

#include "common/divisor.h"
#include "common/dtype.h"
#include "common/macros.h"

namespace flash_ext {

constexpr int kVectorSize = 8;  // elements that a thread moves at once: 16 bytes of a 16-bit type
constexpr int kMaxRowDims = 4;  // leading dimensions that remain when adjacent ones are merged

struct RowIndex {
  uint32_t coordinates[kMaxRowDims];  // the fastest first
  bool nested;                        // more than the first is in use
};

// The rows that all operands of a kernel have in common, numbered in the order of the work.
struct RowSpace {
  uint32_t count = 0;
  int width = 0;
  bool nested = false;
  Divisor sizes[kMaxRowDims - 1];  // the slowest dimension needs none

  FLASH_EXT_HOST_DEVICE RowIndex locate(uint32_t row) const {
    RowIndex index = {{row}, nested};
    if (nested) {
      for (int dim = 0; dim + 1 < kMaxRowDims; ++dim) {
        const auto [quotient, remainder] = sizes[dim].divide(index.coordinates[dim]);
        index.coordinates[dim] = remainder;
        index.coordinates[dim + 1] = quotient;
      }
    }
    return index;
  }
};

// One operand. Its stride is 0 along a dimension that it is broadcast over.
struct Rows {
  char* data = nullptr;                // null for an operand that was not given
  uint64_t strides[kMaxRowDims] = {};  // bytes
  DType dtype = DType::kFloat32;
  bool aligned = false;  // every row starts on 16 bytes and holds whole vectors

  FLASH_EXT_HOST_DEVICE char* start(const RowIndex& index) const {
    uint64_t offset = index.coordinates[0] * strides[0];
    if (index.nested) {
      for (int dim = 1; dim < kMaxRowDims; ++dim) offset += index.coordinates[dim] * strides[dim];
    }
    return data + offset;
  }

  // Every row starts on a multiple of each power of two that divides this.
  uint64_t address_bits() const {
    uint64_t bits = reinterpret_cast<uintptr_t>(data);
    for (const uint64_t stride : strides) bits |= stride;
    return bits;
  }

  bool is_aligned_as(DType type) const { return data == nullptr || (aligned && dtype == type); }
};

// Rows that follow each other without gaps, to be indexed by flat_index().
inline Rows dense_rows(void* data, DType dtype, int width) {
  const bool aligned = reinterpret_cast<uintptr_t>(data) % 16 == 0 && width % kVectorSize == 0;
  return {static_cast<char*>(data), {static_cast<uint64_t>(width) * size_of(dtype)}, dtype, aligned};
}

FLASH_EXT_HOST_DEVICE RowIndex flat_index(uint32_t row) { return {{row}, false}; }

// Cuts every row into the same number of pieces, for kernels that give each thread one.
struct RowPieces {
  uint32_t count;
  Divisor per_row;

  RowPieces(uint32_t rows, int pieces_per_row) : count(rows * pieces_per_row), per_row(pieces_per_row) {}
};

}  // namespace flash_ext
