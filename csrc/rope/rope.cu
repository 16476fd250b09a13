#include "common/launch.cuh"
#include "common/pieces.cuh"
#include "common/vector.cuh"
#include "rope/rope.h"

namespace flash_ext {
namespace {

constexpr int kMinBlocks = 4;  // Aiming for more, ptxas saves registers by delaying the tables' loads.

using RopeParams = InPieces<Rope>;

// Each argument holds the values of a pair's two channels.
FLASH_EXT_DEVICE float2 rotate(float2 x, float2 cos, float2 sin, bool transposed) {
  if (transposed) sin = {-sin.y, -sin.x};
  return {x.x * cos.x - x.y * sin.x, x.y * cos.y + x.x * sin.y};
}

// A thread takes two vectors, `pairs` channels apart. They hold eight whole pairs under either pairing.
template <class T, class Table, bool kInterleaved, bool kFullTables>
__global__ void __launch_bounds__(kPieceThreads, kMinBlocks)
    rope_vectors(const __grid_constant__ RopeParams p) {
  const uint32_t id = blockIdx.x * kPieceThreads + threadIdx.x;
  const auto [row, piece] = p.pieces.per_row.divide(id);
  const int width = id < p.pieces.count ? p.space.width : 0;
  const RowIndex index = p.space.locate(row);
  const Row<T> x(p.x, index, width), out(p.out, index, width);
  const Row<Table> cos(p.cos, index, width), sin(p.sin, index, width);
  const bool rotated = static_cast<int>(piece) * kVectorSize < p.pairs;
  const int low = piece * (rotated ? kVectorSize : 2 * kVectorSize);
  const int columns[2] = {low, low + (rotated ? p.pairs : kVectorSize)};
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const RawVector<T> raw_x[2] = {x.load(columns[0]), x.load(columns[1])};
  if (!rotated) {
    out.store(columns[0], raw_x[0]);
    out.store(columns[1], raw_x[1]);
    return;
  }

  constexpr bool kSameEntries = !kInterleaved && !kFullTables;
  RawVector<Table> raw_cos[2], raw_sin[2];
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    const int entry =
        kInterleaved && !kFullTables ? columns[v] / (2 * kVectorSize) * kVectorSize : columns[v];
    raw_cos[v] = kSameEntries && v == 1 ? raw_cos[0] : cos.load(entry);
    raw_sin[v] = kSameEntries && v == 1 ? raw_sin[0] : sin.load(entry);
  }

  // One table entry for each of the vector's channels.
  const auto by_channel = [&](const Vector& entries, int v) {
    if (kFullTables || !kInterleaved) return entries;
    const bool upper_half = columns[v] & kVectorSize;
    return make_vector([&](int i) { return upper_half ? entries[(kVectorSize + i) / 2] : entries[i / 2]; });
  };
  Vector values[2] = {x.unpack(raw_x[0]), x.unpack(raw_x[1])};
  const Vector cosines[2] = {by_channel(cos.unpack(raw_cos[0]), 0), by_channel(cos.unpack(raw_cos[1]), 1)};
  const Vector sines[2] = {by_channel(sin.unpack(raw_sin[0]), 0), by_channel(sin.unpack(raw_sin[1]), 1)};
#pragma unroll
  for (int pair = 0; pair < kVectorSize; ++pair) {
    const int first = kInterleaved ? 2 * pair : pair, second = first + (kInterleaved ? 1 : kVectorSize);
    const auto pair_of = [&](const Vector(&vectors)[2]) {
      return float2{vectors[first / kVectorSize][first % kVectorSize],
                    vectors[second / kVectorSize][second % kVectorSize]};
    };
    const float2 result = rotate(pair_of(values), pair_of(cosines), pair_of(sines), p.transposed);
    values[first / kVectorSize][first % kVectorSize] = result.x;
    values[second / kVectorSize][second % kVectorSize] = result.y;
  }
  out.store(columns[0], values[0]);
  out.store(columns[1], values[1]);
}

// For every other alignment, type and number of pairs. A row's threads stride over its pairs.
__global__ void __launch_bounds__(kPieceThreads, kMinBlocks)
    rope_elements(const __grid_constant__ RopeParams p) {
  const uint32_t id = blockIdx.x * kPieceThreads + threadIdx.x;
  const auto [row, piece] = p.pieces.per_row.divide(id);
  const int stride = ceil_div(p.space.width, kVectorSize);
  const RowIndex index = p.space.locate(row);
  const char* x = p.x.start(index);
  char* out = p.out.start(index);
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (id >= p.pieces.count) return;

  const auto load_pair = [&](const Rows& rows, int2 columns) {
    const char* start = rows.start(index);
    return float2{load_element(start, columns.x, rows.dtype), load_element(start, columns.y, rows.dtype)};
  };
  for (int pair = piece; pair < p.pairs; pair += stride) {
    const int2 channels = p.interleaved ? int2{2 * pair, 2 * pair + 1} : int2{pair, p.pairs + pair};
    const int2 entries = p.full_tables ? channels : int2{pair, pair};
    const float2 result =
        rotate(load_pair(p.x, channels), load_pair(p.cos, entries), load_pair(p.sin, entries), p.transposed);
    store_element(out, channels.x, p.out.dtype, result.x);
    store_element(out, channels.y, p.out.dtype, result.y);
  }
  for (int channel = 2 * p.pairs + piece; channel < p.space.width; channel += stride) {
    if (p.x.dtype == DType::kFloat32) {
      reinterpret_cast<uint32_t*>(out)[channel] = reinterpret_cast<const uint32_t*>(x)[channel];
    } else {
      reinterpret_cast<uint16_t*>(out)[channel] = reinterpret_cast<const uint16_t*>(x)[channel];
    }
  }
}

template <class T, class Table>
Status launch_vectors(const Rope& p, cudaStream_t stream) {
  constexpr int kChannels = 2 * kVectorSize;
  if (p.interleaved) {
    return p.full_tables ? launch_pieces<rope_vectors<T, Table, true, true>>(p, kChannels, stream)
                         : launch_pieces<rope_vectors<T, Table, true, false>>(p, kChannels, stream);
  }
  return p.full_tables ? launch_pieces<rope_vectors<T, Table, false, true>>(p, kChannels, stream)
                       : launch_pieces<rope_vectors<T, Table, false, false>>(p, kChannels, stream);
}

template <class T>
Status launch_for(const Rope& p, cudaStream_t stream) {
  const auto tables_are = [&](DType type) { return p.cos.is_aligned_as(type) && p.sin.is_aligned_as(type); };
  if (p.pairs % kVectorSize == 0 && p.x.aligned && p.out.aligned) {
    if (tables_are(DType::kFloat32)) return launch_vectors<T, float>(p, stream);
    if (tables_are(p.x.dtype)) return launch_vectors<T, T>(p, stream);
  }
  return launch_pieces<rope_elements>(p, kVectorSize, stream);
}

}  // namespace

Status run_rope(const Rope& problem, cudaStream_t stream) {
  if (problem.x.dtype == DType::kFloat16) return launch_for<__half>(problem, stream);
  if (problem.x.dtype == DType::kBFloat16) return launch_for<__nv_bfloat16>(problem, stream);
  return launch_for<float>(problem, stream);
}

}  // namespace flash_ext
