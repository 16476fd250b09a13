// Moves vectors of eight elements between a row in memory and fp32 registers.
//
// Row<T> is for aligned rows whose type is known at compile time. Row<AnyType> has the same interface and
// reads the type at run time, and Row<Unaligned> the alignment too, so one kernel source serves every mix of
// operands. Loading and unpacking are separate steps: a kernel issues all its loads before it waits for the
// first.
#pragma once

#include <type_traits>

#include "common/element.cuh"
#include "common/rows.h"
#include "common/unaligned.cuh"

namespace flash_ext {

struct AnyType {};
struct Unaligned {};

template <class T>
inline constexpr bool kIsUnaligned = std::is_same_v<T, Unaligned>;
template <class T>
inline constexpr bool kTypeVaries = std::is_same_v<T, AnyType> || kIsUnaligned<T>;

template <int kCount>
struct Floats {
  float values[kCount];

  FLASH_EXT_DEVICE float& operator[](int i) { return values[i]; }
  FLASH_EXT_DEVICE float operator[](int i) const { return values[i]; }
};

using Vector = Floats<kVectorSize>;

template <class Element>
FLASH_EXT_DEVICE Vector make_vector(Element element) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) vector[i] = element(i);
  return vector;
}

// A vector as it lies in memory. A type that varies has room for the widest.
template <class T>
struct RawVector {
  uint32_t words[kTypeVaries<T> ? kVectorSize : kVectorSize * sizeof(T) / 4];
};

// A load leaves the words as they arrive, since to move them is to wait for
// them.
template <>
struct RawVector<Unaligned> {
  static constexpr int kInOrder = 0;
  static constexpr int kOnePerWord = -1;      // 16-bit elements that were loaded singly
  static constexpr int kFirstIsSeventh = -2;  // fp32 elements that came as 1 to 6, 0, 7

  uint32_t words[kVectorSize];
  int order;  // one of the above, or the number of bytes that precede the 16-bit elements
};

// Makes the compiler unpack `raw` again after this point, where it would keep the floats in more registers.
template <class T>
FLASH_EXT_DEVICE void forget_unpacked(RawVector<T>& raw) {
#pragma unroll
  for (uint32_t& word : raw.words) asm volatile("" : "+r"(word));
}

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kFloat32
                           : std::is_same_v<T, __half> ? DType::kFloat16
                                                       : DType::kBFloat16;

template <class T>
FLASH_EXT_DEVICE Vector unpack_words(const uint32_t* words) {
  return make_vector([&](int i) {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      const float2 pair = unpack_pair<kDTypeOf<T>>(words[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    }
  });
}

template <class T>
FLASH_EXT_DEVICE void pack_words(const Vector& vector, uint32_t* words) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(vector[i]);
    } else if (i % 2 == 0) {
      words[i / 2] = pack_pair<kDTypeOf<T>>(vector[i], vector[i + 1]);
    }
  }
}

// Columns are multiples of kVectorSize. Past the width, loads give zeros and stores do nothing; so a thread
// without a row passes a width of 0 and runs the same code as the others.
template <class T>
class Row {
 public:
  using Raw = RawVector<T>;

  FLASH_EXT_DEVICE Row(const Rows& rows, const RowIndex& index, int width)
      : start_(rows.start(index)), width_(width), dtype_(rows.dtype), aligned_(rows.aligned) {}

  // For an operand that may be absent.
  static FLASH_EXT_DEVICE Row optional(const Rows& rows, const RowIndex& index, int width) {
    return Row(rows, index, rows.data != nullptr ? width : 0);
  }

  FLASH_EXT_DEVICE DType dtype() const { return kAnyType ? dtype_ : kDTypeOf<T>; }

  FLASH_EXT_DEVICE bool holds(int column, int element = 0) const {
    return column + (kIsUnaligned<T> ? element : 0) < width_;
  }

  FLASH_EXT_DEVICE Raw load(int column) const {
    Raw raw = {};
    if (!holds(column)) return raw;
    const char* address = address_of(column);
    if constexpr (kIsUnaligned<T>) {
      if (is_wide()) {
        load_wide(address, width_ - column, raw);
      } else {
        load_narrow(address, column, width_ - column, raw);
      }
    } else {
      load_16_bytes(address, raw.words);
      if constexpr (kMayBeWide) {
        if (is_wide()) load_16_bytes(address + kChunkBytes, raw.words + kChunkWords);
      }
    }
    return raw;
  }

  // Puts the words of a load in the elements' order. `unpack` does so too, but each time anew.
  FLASH_EXT_DEVICE void put_in_order(Raw& raw) const {
    if constexpr (kIsUnaligned<T>) {
      uint32_t* words = raw.words;
      if (raw.order > 0) {
        drop_bytes(words, raw.order);
      } else if (raw.order == Raw::kOnePerWord) {
#pragma unroll
        for (int i = 0; i < kChunkWords; ++i) words[i] = __byte_perm(words[2 * i], words[2 * i + 1], 0x5410);
      } else if (raw.order == Raw::kFirstIsSeventh) {
        const uint32_t first = words[6];
#pragma unroll
        for (int i = 6; i > 0; --i) words[i] = words[i - 1];
        words[0] = first;
      }
      raw.order = Raw::kInOrder;
    }
  }

  // An unaligned row is stored fastest when neighbouring lanes have neighbouring vectors.
  FLASH_EXT_DEVICE void store(int column, const Raw& raw) const {
    if (!holds(column)) return;
    if constexpr (kIsUnaligned<T>) {
      store_anywhere(address_of(column), width_ - column, raw);
    } else {
      store_chunks(address_of(column), raw);
    }
  }

  FLASH_EXT_DEVICE void store(int column, const Vector& vector) const { store(column, pack(vector)); }

  // Far less code than `store`, and slower on unaligned rows. For what a kernel writes little of.
  FLASH_EXT_DEVICE void store_simply(int column, const Vector& vector) const {
    const Raw raw = pack(vector);
    if (!holds(column)) return;
    char* address = address_of(column);
    if (aligned_) {
      store_chunks(address, raw);
    } else {
      store_elements(address, width_ - column, raw);
    }
  }

  // Starts the vector on its way into L2, at no cost in registers.
  FLASH_EXT_DEVICE void prefetch(int column) const {
    if (holds(column)) prefetch_to_l2(address_of(column));
  }

  FLASH_EXT_DEVICE Vector unpack(const Raw& loaded) const {
    if constexpr (kAnyType) {
      Raw raw = loaded;
      put_in_order(raw);
      if (is_wide()) return unpack_words<float>(raw.words);
      if (dtype_ == DType::kFloat16) return unpack_words<__half>(raw.words);
      return unpack_words<__nv_bfloat16>(raw.words);
    } else {
      return unpack_words<T>(loaded.words);
    }
  }

  FLASH_EXT_DEVICE Raw pack(const Vector& vector) const {
    Raw raw = {};
    if constexpr (!kAnyType) {
      pack_words<T>(vector, raw.words);
    } else if (is_wide()) {
      pack_words<float>(vector, raw.words);
    } else if (dtype_ == DType::kFloat16) {
      pack_words<__half>(vector, raw.words);
    } else {
      pack_words<__nv_bfloat16>(vector, raw.words);
    }
    return raw;
  }

  // The values as this row would hold them.
  FLASH_EXT_DEVICE Vector rounded(const Vector& vector) const { return unpack(pack(vector)); }

 private:
  static constexpr bool kAnyType = kTypeVaries<T>;
  static constexpr bool kMayBeWide = kAnyType || sizeof(T) == 4;

  FLASH_EXT_DEVICE bool is_wide() const { return dtype() == DType::kFloat32; }

  FLASH_EXT_DEVICE char* address_of(int column) const {
    return start_ + static_cast<uint64_t>(static_cast<uint32_t>(column)) * (is_wide() ? 4u : 2u);
  }

  // `count` is the number of elements from `address` to the row's end.
  template <class Bits>
  static FLASH_EXT_DEVICE void load_elements(const char* address, int count, Raw& raw) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (i == 0 || i < count) raw.words[i] = reinterpret_cast<const Bits*>(address)[i];
    }
  }

  // Takes both chunks that the vector touches, unless one reaches outside the row. Neighbours share them in
  // L1.
  static FLASH_EXT_DEVICE void load_narrow(const char* address, int column, int count, Raw& raw) {
    const int offset = offset_in_chunk(address);
    const int bytes_after = -offset & (kChunkBytes - 1);
    if (min(2 * column - offset, 2 * count - kChunkBytes - bytes_after) >= 0) {
      load_16_bytes(address - offset, raw.words);
      if (offset != 0) load_16_bytes(address - offset + kChunkBytes, raw.words + kChunkWords);
      raw.order = offset;
    } else {
      load_elements<uint16_t>(address, count, raw);
      raw.order = Raw::kOnePerWord;
    }
  }

  // Three chunks would not fit the registers, so an unaligned vector comes as three pairs and two elements.
  static FLASH_EXT_DEVICE void load_wide(const char* address, int count, Raw& raw) {
    const int offset = offset_in_chunk(address);
    if (count < kVectorSize) {
      load_elements<uint32_t>(address, count, raw);
    } else if (offset == 0) {
      load_16_bytes(address, raw.words);
      load_16_bytes(address + kChunkBytes, raw.words + kChunkWords);
    } else {
      const int odd_bytes = offset & 4;
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        const uint2 pair = reinterpret_cast<const uint2*>(address + odd_bytes)[i];
        raw.words[2 * i] = pair.x, raw.words[2 * i + 1] = pair.y;
      }
      raw.words[6] = reinterpret_cast<const uint32_t*>(address)[odd_bytes != 0 ? 0 : 6];
      raw.words[7] = reinterpret_cast<const uint32_t*>(address)[7];
      raw.order = odd_bytes != 0 ? Raw::kFirstIsSeventh : Raw::kInOrder;
    }
  }

  FLASH_EXT_DEVICE void store_anywhere(char* address, int count, Raw raw) const {
    put_in_order(raw);
    if (count < kVectorSize) {
      store_elements(address, count, raw);
    } else if (offset_in_chunk(address) == 0) {
      store_chunks(address, raw);
    } else if (is_wide()) {
      store_across_chunks<kVectorSize, 4>(address, raw.words);
    } else {
      store_across_chunks<kVectorSize / 2, 2>(address, raw.words);
    }
  }

  FLASH_EXT_DEVICE void store_chunks(char* address, const Raw& raw) const {
    store_16_bytes(address, raw.words);
    if constexpr (kMayBeWide) {
      if (is_wide()) store_16_bytes(address + kChunkBytes, raw.words + kChunkWords);
    }
  }

  FLASH_EXT_DEVICE void store_elements(char* address, int count, const Raw& raw) const {
    if (is_wide()) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        if (i < count) reinterpret_cast<uint32_t*>(address)[i] = raw.words[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        if (i < count) reinterpret_cast<uint16_t*>(address)[i] = raw.words[i / 2] >> (i % 2 * 16);
      }
    }
  }

  char* start_;
  int width_;
  DType dtype_;
  bool aligned_;
};

// Calls `run` with a value of the type that Row should take for these operands: their 16-bit type when
// they all have it and are aligned, else one of the two that vary.
template <class Run, class... Operands>
auto with_row_type(Run run, const Operands&... operands) {
  if ((operands.is_aligned_as(DType::kBFloat16) && ...)) return run(__nv_bfloat16{});
  if ((operands.is_aligned_as(DType::kFloat16) && ...)) return run(__half{});
  if (((operands.data == nullptr || operands.aligned) && ...)) return run(AnyType{});
  return run(Unaligned{});
}

}  // namespace flash_ext
