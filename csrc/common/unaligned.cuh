// Wide accesses to bytes that start anywhere. None of them touches a byte that its caller does not own.
#pragma once

#include <cstdint>

#include "common/macros.h"

namespace flash_ext {

// Memory is cut into chunks of 16 bytes, the most that one instruction moves.
constexpr int kChunkBytes = 16, kChunkWords = 4;

FLASH_EXT_DEVICE int offset_in_chunk(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kChunkBytes;
}

FLASH_EXT_DEVICE void load_16_bytes(const char* address, uint32_t* words) {
  const uint4 loaded = *reinterpret_cast<const uint4*>(address);
  words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
}

FLASH_EXT_DEVICE void store_16_bytes(char* address, const uint32_t* words) {
  *reinterpret_cast<uint4*>(address) = {words[0], words[1], words[2], words[3]};
}

// Moves words[count + i] to words[i], for i < kKept and count < 4. An index that is known only at run time
// would put the array in local memory.
template <int kKept>
FLASH_EXT_DEVICE void drop_words(uint32_t* words, int count) {
#pragma unroll
  for (int i = 0; i <= kKept; ++i) words[i] = count & 2 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < kKept; ++i) words[i] = count & 1 ? words[i + 1] : words[i];
}

// Of two chunks, moves the 16 bytes from the even `offset` on into the first.
FLASH_EXT_DEVICE void drop_bytes(uint32_t* words, int offset) {
  drop_words<kChunkWords + 1>(words, offset / 4);
#pragma unroll
  for (int i = 0; i < kChunkWords; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], offset * 8);
}

// Stores one or two chunks' worth of elements of kElementBytes, at an address that is not a chunk's.
//
// L2 takes as long over a part of a sector as over all of it, so narrow stores are several times slower. A
// lane whose bytes follow those of the lane before it therefore fetches that lane's last bytes, and stores
// the chunk that they share. Any lanes may call this together; those that find no neighbour store their own
// ends.
template <int kWords, int kElementBytes>
FLASH_EXT_DEVICE void store_across_chunks(char* address, const uint32_t* words) {
  const unsigned callers = __activemask();
  const unsigned own_bit = 1u << (threadIdx.y * blockDim.x + threadIdx.x) % 32;
  const auto of_previous = [&](auto value) { return __shfl_up_sync(callers, value, 1); };
  const auto position = reinterpret_cast<uintptr_t>(address);
  const bool joins_previous = of_previous(position) + 4 * kWords == position && (callers << 1 & own_bit);
  const bool joins_next = __ballot_sync(callers, joins_previous) >> 1 & own_bit;

  // First the bytes move to where they lie within words of memory, and then the words within chunks.
  const int offset = offset_in_chunk(address), odd_bytes = kElementBytes == 2 ? offset & 2 : 0;
  constexpr int kBorrowed = kChunkWords - 1;
  uint32_t window[kBorrowed + kWords];
  uint32_t* own = window + kBorrowed;
  const uint32_t before = kElementBytes == 2 ? of_previous(words[kWords - 1]) : 0;
#pragma unroll
  for (int i = 0; i < kWords; ++i)
    own[i] = __funnelshift_l(i > 0 ? words[i - 1] : before, words[i], odd_bytes * 8);
#pragma unroll
  for (int i = 0; i < kBorrowed; ++i) window[i] = of_previous(own[kWords - kBorrowed + i]);

  const int first_chunk_words = kChunkWords - offset / 4;
  uint32_t* own_address = reinterpret_cast<uint32_t*>(address - odd_bytes);
  uint16_t* halves = reinterpret_cast<uint16_t*>(address);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const bool in_first = i == 0 || (i < kChunkWords && i < first_chunk_words);
    const bool in_last = i > kWords - kChunkWords && i >= first_chunk_words + kWords - kChunkWords;
    const bool alone = (in_first && !joins_previous) || (in_last && !joins_next);
    if (alone && (i > 0 || odd_bytes == 0)) own_address[i] = own[i];
  }
  if (odd_bytes != 0 && !joins_previous) halves[0] = words[0];
  if (odd_bytes != 0 && !joins_next) halves[2 * kWords - 1] = words[kWords - 1] >> 16;

  drop_words<kWords>(window, first_chunk_words - 1);
  if (joins_previous) store_16_bytes(address - offset, window);
  if constexpr (kWords > kChunkWords) store_16_bytes(address - offset + kChunkBytes, window + kChunkWords);
}

}  // namespace flash_ext
