// Unaligned rows of 16-bit elements, for kernels whose teams take neighbouring vectors (see reduce.cuh).
//
// Instructions bound such a kernel on Row<Unaligned>. This row has no paths for fp32, and its lanes know
// their neighbours without asking.
#pragma once

#include "common/reduce.cuh"

namespace flash_ext {

struct UnalignedHalves {};

template <>
inline constexpr bool kIsUnaligned<UnalignedHalves> = true;

template <>
struct RawVector<UnalignedHalves> : RawVector<Unaligned> {};

// For a vector that has been put in order.
FLASH_EXT_DEVICE void forget_unpacked(RawVector<UnalignedHalves>& raw) {
#pragma unroll
  for (int i = 0; i < kChunkWords; ++i) asm volatile("" : "+r"(raw.words[i]));
}

// Moves each byte of a chunk up by the even `offset`. Those that leave at the top come in at the bottom.
FLASH_EXT_DEVICE void rotate_chunk(const uint32_t* words, int offset, uint32_t* rotated) {
  uint32_t by_pairs[kChunkWords], by_words[kChunkWords];
#pragma unroll
  for (int i = 0; i < kChunkWords; ++i) by_pairs[i] = offset & 8 ? words[i ^ 2] : words[i];
#pragma unroll
  for (int i = 0; i < kChunkWords; ++i) by_words[i] = offset & 4 ? by_pairs[(i + 3) % 4] : by_pairs[i];
#pragma unroll
  for (int i = 0; i < kChunkWords; ++i)
    rotated[i] = __funnelshift_l(by_words[(i + 3) % 4], by_words[i], offset * 8);
}

template <>
class Row<UnalignedHalves> : public Row<Unaligned> {
 public:
  using Raw = RawVector<UnalignedHalves>;

  FLASH_EXT_DEVICE Row(const Rows& rows, const RowIndex& index, int width)
      : Row<Unaligned>(as_halves(rows), index, width),
        offset_(offset_in_chunk(rows.start(index))),
        chunks_(rows.start(index) - offset_),
        width_(width) {}

  static FLASH_EXT_DEVICE Row optional(const Rows& rows, const RowIndex& index, int width) {
    return Row(rows, index, rows.data != nullptr ? width : 0);
  }

  // Takes both chunks that the vector touches, unless one reaches outside the row.
  FLASH_EXT_DEVICE Raw load(int column) const {
    const char* chunk = chunk_of(column);
    Raw raw;
    if (column >= offset_ / 2 && column <= width_ - kVectorSize - head_bytes() / 2) {
      raw = {{{}, offset_}};
      load_16_bytes(chunk, raw.words);
      if (offset_ != 0) load_16_bytes(chunk + kChunkBytes, raw.words + kChunkWords);
    } else {
      const uint16_t* elements = reinterpret_cast<const uint16_t*>(chunk + offset_);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) raw.words[i] = i < width_ - column ? elements[i] : 0;
      raw.order = Raw::kOnePerWord;
    }
    return raw;
  }

  // The whole warp must call this together, and a team's lanes with adjacent vectors.
  //
  // A vector's head ends one chunk and its tail starts the next. A lane stores its head together with the
  // tail of the lane before it, as in `store_across_chunks`. What has no partner goes in pieces of 2, 4 and 8
  // bytes.
  FLASH_EXT_DEVICE void store(int column, const Vector& vector) const {
    const RawVector<Unaligned> raw = pack(vector);
    uint32_t rotated[kChunkWords], joined[kChunkWords];
    rotate_chunk(raw.words, offset_, rotated);
#pragma unroll
    for (int i = 0; i < kChunkWords; ++i) {
      const uint32_t head_bits = __funnelshift_lc(0u, ~0u, max(offset_ * 8 - i * 32, 0));
      joined[i] = (rotated[i] & head_bits) | (__shfl_up_sync(0xffffffffu, rotated[i], 1) & ~head_bits);
    }

    char* chunk = chunk_of(column);
    uint16_t* elements = reinterpret_cast<uint16_t*>(chunk + offset_);
    const int count = width_ - column;
    if (count < kVectorSize) {
#pragma unroll
      for (int i = 0; i < kVectorSize - 1; ++i) {
        if (i < count) elements[i] = raw.words[i / 2] >> (i % 2 * 16);
      }
      return;
    }

    const unsigned lane = threadIdx.x % kWarpSize;
    const bool ends_run = lane + 1 == min(blockDim.x, kWarpSize) || count < 2 * kVectorSize;
    const int lone_head = lane == 0 ? head_bytes() : 0, lone_tail = ends_run ? offset_ : 0;
    uint32_t* words = reinterpret_cast<uint32_t*>(chunk);
    uint2* pairs = reinterpret_cast<uint2*>(chunk);
    if (lone_head == 0) store_16_bytes(chunk, joined);
    if (lone_head & 2) elements[0] = raw.words[0];
    if ((lone_head & 12) == 12) words[1] = rotated[1];
    if ((lone_head & 12) == 4) words[3] = rotated[3];
    if (lone_head & 8) pairs[1] = {rotated[2], rotated[3]};
    if (lone_tail & 8) pairs[2] = {rotated[0], rotated[1]};
    if ((lone_tail & 12) == 4) words[4] = rotated[0];
    if ((lone_tail & 12) == 12) words[6] = rotated[2];
    if (lone_tail & 2) elements[kVectorSize - 1] = raw.words[kChunkWords - 1] >> 16;
  }

 private:
  // Changes no value, but shows the compiler that the type is not fp32.
  static FLASH_EXT_DEVICE Rows as_halves(Rows rows) {
    rows.dtype = rows.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
    return rows;
  }

  // 0 for a row that starts on a chunk.
  FLASH_EXT_DEVICE int head_bytes() const { return -offset_ & (kChunkBytes - 1); }

  FLASH_EXT_DEVICE char* chunk_of(int column) const {
    return chunks_ + static_cast<uint64_t>(static_cast<uint32_t>(column)) * 2;
  }

  int offset_;    // of every vector in its first chunk
  char* chunks_;  // the first that the row touches
  int width_;
};

template <class... Operands>
bool all_halves(const Operands&... operands) {
  return ((operands.data == nullptr || size_of(operands.dtype) == 2) && ...);
}

}  // namespace flash_ext
