// How wgmma finds an operand in shared memory. CuTe derives the same numbers from a tensor's layout, but its
// algebra would take a quarter of the time that a kernel's file needs to compile.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "hopper/shared_tile.cuh"

namespace flash_ext {

namespace gmma = cute::SM90::GMMA;

// One instruction sums over a slice of a tile: 16 columns for Major::K, and 16 rows for Major::MN.
template <gmma::Major kMajor, class Tile>
class SliceDescriptors {
 public:
  FLASH_EXT_DEVICE explicit SliceDescriptors(const Tile& tile) {
    const uint32_t start = cute::cast_smem_ptr_to_uint(tile.elements) / 16 & 0x3fff;
    first_.desc_ = kSwizzle << 62 | kEightRows << 32 | kPanelStep << 16 | start;
    // A slice then costs one addition. Hoisted out of the loop over tiles, it would cost two registers.
    asm volatile("" : "+r"(first_.reg32_[0]));
  }

  FLASH_EXT_DEVICE uint64_t operator[](int slice) const {
    cute::GmmaDescriptor moved;  // The address is in the lower word.
    moved.reg32_[0] = first_.reg32_[0] + (kSumsColumns ? units_to(0, 16 * slice) : units_to(16 * slice, 0));
    moved.reg32_[1] = first_.reg32_[1];
    return moved.desc_;
  }

 private:
  static constexpr bool kSumsColumns = kMajor == gmma::Major::K;
  static constexpr int kPanelWidth = Tile::kPanelWidth;

  // A descriptor counts in 16 bytes, as if there were no swizzle.
  static FLASH_EXT_HOST_DEVICE constexpr uint32_t units_to(int row, int col) {
    const int panel = col / kPanelWidth;
    return ((panel * Tile::kHeight + row) * kPanelWidth + col % kPanelWidth) * sizeof(uint16_t) / 16;
  }

  // The fields that the PTX manual calls swizzle mode, stride offset and leading offset. The last is read
  // only where a slice spans several panels.
  static constexpr uint64_t kSwizzle = kPanelWidth == 64 ? 1 : 2;  // of 128 bytes, or of 64
  static constexpr uint64_t kEightRows = units_to(8, 0);
  static constexpr uint64_t kPanelStep = kSumsColumns                 ? 1
                                         : Tile::kWidth > kPanelWidth ? units_to(0, kPanelWidth)
                                                                      : 0;

  cute::GmmaDescriptor first_;
};

template <gmma::Major kMajor, class Tile>
FLASH_EXT_DEVICE SliceDescriptors<kMajor, Tile> slices_of(const Tile& tile) {
  return SliceDescriptors<kMajor, Tile>(tile);
}

}  // namespace flash_ext
