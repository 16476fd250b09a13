// The rotation of a thread's channels.
#pragma once

#include "common/vector.cuh"

namespace flash_ext {

// Each argument holds the values of a pair's two channels.
FLASH_EXT_DEVICE float2 rotate(float2 x, float2 cos, float2 sin, bool transposed) {
  if (transposed) sin = {-sin.y, -sin.x};
  return {x.x * cos.x - x.y * sin.x, x.y * cos.y + x.x * sin.y};
}

constexpr int kPieceChannels = 2 * kVectorSize;

// Two vectors of a head, `pairs` channels apart, which hold eight whole pairs under either pairing. After the
// last pair they are adjacent.
struct Piece {
  bool rotated;
  int columns[2];

  FLASH_EXT_DEVICE Piece(int piece, int pairs) : rotated(piece * kVectorSize < pairs) {
    columns[0] = piece * (rotated ? kVectorSize : kPieceChannels);
    columns[1] = columns[0] + (rotated ? pairs : kVectorSize);
  }
};

// Loads a piece's table entries when it is made, and waits for them in `apply`.
template <class Table, bool kInterleaved, bool kFullTables>
class PieceRotation {
 public:
  FLASH_EXT_DEVICE PieceRotation(const Row<Table>& cos, const Row<Table>& sin, const Piece& piece)
      : cos_(cos), sin_(sin), piece_(piece) {
    constexpr bool kSameEntries = !kInterleaved && !kFullTables;
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      const int column = piece.columns[v];
      const int entry = kInterleaved && !kFullTables ? column / kPieceChannels * kVectorSize : column;
      raw_cos_[v] = kSameEntries && v == 1 ? raw_cos_[0] : cos.load(entry);
      raw_sin_[v] = kSameEntries && v == 1 ? raw_sin_[0] : sin.load(entry);
    }
  }

  FLASH_EXT_DEVICE void apply(Vector (&values)[2], bool transposed) const {
    const Vector cosines[2] = {by_channel(cos_.unpack(raw_cos_[0]), 0),
                               by_channel(cos_.unpack(raw_cos_[1]), 1)};
    const Vector sines[2] = {by_channel(sin_.unpack(raw_sin_[0]), 0),
                             by_channel(sin_.unpack(raw_sin_[1]), 1)};
#pragma unroll
    for (int pair = 0; pair < kVectorSize; ++pair) {
      const int first = kInterleaved ? 2 * pair : pair, second = first + (kInterleaved ? 1 : kVectorSize);
      const auto pair_of = [&](const Vector(&vectors)[2]) {
        return float2{vectors[first / kVectorSize][first % kVectorSize],
                      vectors[second / kVectorSize][second % kVectorSize]};
      };
      const float2 result = rotate(pair_of(values), pair_of(cosines), pair_of(sines), transposed);
      values[first / kVectorSize][first % kVectorSize] = result.x;
      values[second / kVectorSize][second % kVectorSize] = result.y;
    }
  }

 private:
  // One table entry for each of the vector's channels.
  FLASH_EXT_DEVICE Vector by_channel(const Vector& entries, int v) const {
    if (kFullTables || !kInterleaved) return entries;
    const bool upper_half = piece_.columns[v] & kVectorSize;
    return make_vector([&](int i) { return upper_half ? entries[(kVectorSize + i) / 2] : entries[i / 2]; });
  }

  Row<Table> cos_, sin_;
  Piece piece_;
  RawVector<Table> raw_cos_[2], raw_sin_[2];
};

// Calls `run` with the two options as compile-time constants.
template <class Run>
auto with_pairing(bool interleaved, bool full_tables, Run run) {
  const auto with_tables = [&](auto pairing) {
    return full_tables ? run(pairing, std::true_type{}) : run(pairing, std::false_type{});
  };
  return interleaved ? with_tables(std::true_type{}) : with_tables(std::false_type{});
}

}  // namespace flash_ext
