// Loads a thread's run of several adjacent vectors from a row that starts anywhere.
#pragma once

#include "common/vector.cuh"

namespace flash_ext {

// A chunk of which only elements [begin, end) may be read. The others become `filler`.
template <class Bits>
FLASH_EXT_DEVICE void load_part_of_chunk(const char* chunk, int begin, int end, Bits filler,
                                         uint32_t* words) {
  constexpr int kCount = kChunkBytes / sizeof(Bits);
  uint32_t elements[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    elements[i] = i >= begin && i < end ? reinterpret_cast<const Bits*>(chunk)[i] : filler;
#pragma unroll
  for (int i = 0; i < kChunkWords; ++i) {
    if constexpr (sizeof(Bits) == 4) {
      words[i] = elements[i];
    } else {
      words[i] = __byte_perm(elements[2 * i], elements[2 * i + 1], 0x5410);
    }
  }
}

// Loads the vectors from column `first` on, which is in the row. Elements past its end repeat that column's.
template <class T, int kVectors>
FLASH_EXT_DEVICE void load_unaligned_span(const char* row, int width, int first,
                                          RawVector<T> (&raw)[kVectors]) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  constexpr int kChunkElements = kChunkBytes / sizeof(T), kVectorWords = sizeof(RawVector<T>) / 4;
  constexpr int kWords = kVectors * kVectorWords, kChunks = kWords / kChunkWords + 1;
  const Bits* elements = reinterpret_cast<const Bits*>(row) + static_cast<uint32_t>(first);
  const int offset = offset_in_chunk(elements), skipped = offset / sizeof(T);
  const char* chunks = reinterpret_cast<const char*>(elements) - offset;
  const int end = width - first + skipped;  // of the row, in elements from `chunks` on
  const auto is_in_row = [&](int chunk) {
    return (chunk > 0 || first >= skipped) && (chunk + 1) * kChunkElements <= end;
  };

  uint32_t words[kChunks * kChunkWords] = {};
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    if (is_in_row(chunk)) load_16_bytes(chunks + chunk * kChunkBytes, words + chunk * kChunkWords);
  }
  if (!is_in_row(0) || !is_in_row(kChunks - 1)) {
    const Bits filler = elements[0];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (is_in_row(chunk)) continue;
      load_part_of_chunk(chunks + chunk * kChunkBytes, chunk == 0 ? skipped : 0, end - chunk * kChunkElements,
                         filler, words + chunk * kChunkWords);
    }
  }

  drop_words<kWords + 1>(words, offset / 4);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    raw[i / kVectorWords].words[i % kVectorWords] =
        sizeof(T) == 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], offset * 8);
  }
}

}  // namespace flash_ext
