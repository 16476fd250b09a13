// Moves vectors of eight elements between a row in memory and fp32 registers.
//
// Row<T> is for aligned rows whose type is known at compile time. Row<AnyType> has the same interface and
// reads type and alignment at run time, so one kernel source serves every mix of operands. Loading and
// unpacking are separate steps: a kernel issues all its loads before it waits for the first.
#pragma once

#include <type_traits>

#include "common/element.cuh"
#include "common/rows.h"

namespace flash_ext {

struct AnyType {};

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

// A vector as it lies in memory. AnyType has room for the widest type.
template <class T>
struct RawVector {
  uint32_t words[std::is_same_v<T, AnyType> ? kVectorSize : kVectorSize * sizeof(T) / 4];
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

FLASH_EXT_DEVICE void load_16_bytes(const char* address, uint32_t* words) {
  const uint4 loaded = *reinterpret_cast<const uint4*>(address);
  words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
}

FLASH_EXT_DEVICE void store_16_bytes(char* address, const uint32_t* words) {
  *reinterpret_cast<uint4*>(address) = {words[0], words[1], words[2], words[3]};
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
    return column + (kAnyType ? element : 0) < width_;
  }

  FLASH_EXT_DEVICE Raw load(int column) const {
    Raw raw = {};
    if (!holds(column)) return raw;
    const char* address = address_of(column);
    if (!kAnyType || aligned_) {
      load_16_bytes(address, raw.words);
      if constexpr (kMayBeWide) {
        if (is_wide()) load_16_bytes(address + 16, raw.words + 4);
      }
    } else if constexpr (kAnyType) {
      load_elements(address, width_ - column, raw);
    }
    return raw;
  }

  FLASH_EXT_DEVICE void store(int column, const Raw& raw) const {
    if (!holds(column)) return;
    char* address = address_of(column);
    if (!kAnyType || aligned_) {
      store_16_bytes(address, raw.words);
      if constexpr (kMayBeWide) {
        if (is_wide()) store_16_bytes(address + 16, raw.words + 4);
      }
    } else if constexpr (kAnyType) {
      store_elements(address, width_ - column, raw);
    }
  }

  FLASH_EXT_DEVICE void store(int column, const Vector& vector) const { store(column, pack(vector)); }

  // Starts the vector on its way into L2, at no cost in registers.
  FLASH_EXT_DEVICE void prefetch(int column) const {
    if (holds(column)) prefetch_to_l2(address_of(column));
  }

  FLASH_EXT_DEVICE Vector unpack(const Raw& raw) const {
    if constexpr (kAnyType) {
      if (is_wide()) return unpack_words<float>(raw.words);
      if (dtype_ == DType::kFloat16) return unpack_words<__half>(raw.words);
      return unpack_words<__nv_bfloat16>(raw.words);
    } else {
      return unpack_words<T>(raw.words);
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
  static constexpr bool kAnyType = std::is_same_v<T, AnyType>;
  static constexpr bool kMayBeWide = sizeof(Raw) == 32;

  FLASH_EXT_DEVICE bool is_wide() const { return dtype() == DType::kFloat32; }

  FLASH_EXT_DEVICE char* address_of(int column) const {
    return start_ + static_cast<uint64_t>(static_cast<uint32_t>(column)) * (is_wide() ? 4u : 2u);
  }

  FLASH_EXT_DEVICE void load_elements(const char* address, int count, Raw& raw) const {
    if (is_wide()) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        if (i < count) raw.words[i] = reinterpret_cast<const uint32_t*>(address)[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const uint32_t bits = i < count ? reinterpret_cast<const uint16_t*>(address)[i] : 0;
        raw.words[i / 2] |= bits << (i % 2 * 16);
      }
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
// they all have it and are aligned, else AnyType.
template <class Run, class... Operands>
auto with_row_type(Run run, const Operands&... operands) {
  if ((operands.is_aligned_as(DType::kBFloat16) && ...)) return run(__nv_bfloat16{});
  if ((operands.is_aligned_as(DType::kFloat16) && ...)) return run(__half{});
  return run(AnyType{});
}

}  // namespace flash_ext
