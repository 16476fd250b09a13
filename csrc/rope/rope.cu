#include <cstring>

#include "common/launch.cuh"
#include "common/pieces.cuh"
#include "rope/rope.h"
#include "rope/rotation.cuh"

namespace flash_ext {
namespace {

constexpr int kMinBlocks = 4;  // Aiming for more, ptxas saves registers by delaying the tables' loads.

using RopeParams = InPieces<Rope>;

// A thread takes one piece of a row.
template <class T, class Table, bool kInterleaved, bool kFullTables>
__global__ void __launch_bounds__(kPieceThreads, kMinBlocks)
    rope_vectors(const __grid_constant__ RopeParams p) {
  const uint32_t id = blockIdx.x * kPieceThreads + threadIdx.x;
  const auto [row, piece_in_row] = p.pieces.per_row.divide(id);
  const int width = id < p.pieces.count ? p.space.width : 0;
  const RowIndex index = p.space.locate(row);
  const Row<T> x(p.x, index, width), out(p.out, index, width);
  const Row<Table> cos(p.cos, index, width), sin(p.sin, index, width);
  const Piece piece(piece_in_row, p.pairs);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const RawVector<T> raw_x[2] = {x.load(piece.columns[0]), x.load(piece.columns[1])};
  if (!piece.rotated) {
    out.store(piece.columns[0], raw_x[0]);
    out.store(piece.columns[1], raw_x[1]);
    return;
  }

  const PieceRotation<Table, kInterleaved, kFullTables> rotation(cos, sin, piece);
  Vector values[2] = {x.unpack(raw_x[0]), x.unpack(raw_x[1])};
  rotation.apply(values, p.transposed);
  out.store(piece.columns[0], values[0]);
  out.store(piece.columns[1], values[1]);
}

// For every other alignment, type of table and number of pairs. A thread takes two runs of kRun channels, as
// many as all addresses allow, and neighbouring threads take neighbouring runs. It does so in a batch of rows
// that share their table entries, which keeps enough bytes in flight and spreads the cost of finding them.
template <int kRun>
constexpr uint32_t kMaxBatchRows = kRun == 1 ? 8 : 4;

struct RunParams : Rope {
  uint32_t line_rows;   // the size of the fastest dimension, which no batch leaves
  uint32_t batch_rows;  // 1 if the tables change along it
  RowPieces batches;    // of each line
};

// Kept as whole words, which are not taken apart, and so not waited for, before all loads are under way.
template <class T, int kRun>
struct alignas(kRun * sizeof(T)) Run {
  using Word = std::conditional_t<kRun * sizeof(T) == 2, uint16_t, uint32_t>;
  Word words[kRun * sizeof(T) / sizeof(Word)];
};

// The first channels of a piece's two runs, which hold whole pairs. The last run may lie past the row.
template <int kRun>
FLASH_EXT_DEVICE int2 run_columns(const Rope& p, int piece) {
  const int low = piece * kRun;
  if (low >= p.pairs) return {p.pairs + low, ceil_div(p.space.width, 2 * kRun) * kRun + low};
  return kRun == 1 && p.interleaved ? int2{2 * low, 2 * low + 1} : int2{low, low + p.pairs};
}

// One table entry for each channel of the two runs.
template <int kRun>
FLASH_EXT_DEVICE Floats<2 * kRun> load_entries(const Rope& p, const Rows& table, const RowIndex& index,
                                               int2 columns) {
  const int halved = p.interleaved && !p.full_tables;
  const int firsts[2] = {columns.x >> halved, p.full_tables || halved ? columns.y >> halved : columns.x};
  const char* start = table.start(index);
  Floats<2 * kRun> entries;
  const auto load_as = [&](DType dtype) {
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      entries[i] = load_element(start, firsts[i / kRun] + (i % kRun >> halved), dtype);
    }
  };
  if (table.dtype == DType::kFloat32) {
    load_as(DType::kFloat32);
  } else {
    load_as(table.dtype == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16);
  }
  return entries;
}

template <bool kInterleaved, class T, int kRun>
FLASH_EXT_DEVICE void rotate_runs(Run<T, kRun> (&runs)[2], const Floats<2 * kRun>& cos,
                                  const Floats<2 * kRun>& sin, bool transposed) {
  T channels[2 * kRun];
  memcpy(channels, runs, sizeof(runs));
#pragma unroll
  for (int pair = 0; pair < kRun; ++pair) {
    const int first = kInterleaved ? 2 * pair : pair, second = first + (kInterleaved ? 1 : kRun);
    T &a = channels[first], &b = channels[second];
    const float2 result = rotate({a, b}, {cos[first], cos[second]}, {sin[first], sin[second]}, transposed);
    a = result.x, b = result.y;
  }
  memcpy(runs, channels, sizeof(runs));
}

template <class T, int kRun>
__global__ void __launch_bounds__(kPieceThreads, kMinBlocks) rope_runs(const __grid_constant__ RunParams p) {
  using Channels = Run<T, kRun>;
  const uint32_t batch = blockIdx.x * blockDim.y + threadIdx.y;
  const auto [line, batch_in_line] = p.batches.per_row.divide(batch);
  const uint32_t first_row = batch_in_line * p.batch_rows, rows = min(p.batch_rows, p.line_rows - first_row);
  const RowIndex index = p.space.locate(line * p.line_rows + first_row);
  const int piece = (blockIdx.z * gridDim.y + blockIdx.y) * blockDim.x + threadIdx.x;
  const int2 columns = run_columns<kRun>(p, piece);
  const bool has_second = columns.y < p.space.width;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (batch >= p.batches.count || piece >= ceil_div(p.space.width, 2 * kRun)) return;

  const auto run_at = [](char* row, int column) {
    return reinterpret_cast<Channels*>(reinterpret_cast<T*>(row) + column);
  };
  char *x = p.x.start(index), *out = p.out.start(index);
  Channels runs[kMaxBatchRows<kRun>][2] = {};
#pragma unroll
  for (uint32_t row = 0; row < kMaxBatchRows<kRun>; ++row, x += p.x.strides[0]) {
    if (row < rows) runs[row][0] = *run_at(x, columns.x);
    if (row < rows && has_second) runs[row][1] = *run_at(x, columns.y);
  }

  if (piece * kRun < p.pairs) {
    const auto cos = load_entries<kRun>(p, p.cos, index, columns);
    const auto sin = load_entries<kRun>(p, p.sin, index, columns);
    if (kRun > 1 && p.interleaved) {
#pragma unroll
      for (auto& of_row : runs) rotate_runs<true>(of_row, cos, sin, p.transposed);
    } else {
#pragma unroll
      for (auto& of_row : runs) rotate_runs<false>(of_row, cos, sin, p.transposed);
    }
  }

#pragma unroll
  for (uint32_t row = 0; row < kMaxBatchRows<kRun>; ++row, out += p.out.strides[0]) {
    if (row < rows) *run_at(out, columns.x) = runs[row][0];
    if (row < rows && has_second) *run_at(out, columns.y) = runs[row][1];
  }
}

// Launches the instance with the longest runs, up to kRun, that the rows allow.
template <class T, int kRun>
Status launch_runs(const Rope& p, cudaStream_t stream) {
  if constexpr (kRun > 1) {
    const bool aligned = (p.x.address_bits() | p.out.address_bits()) % sizeof(Run<T, kRun>) == 0;
    if (!aligned || p.pairs % kRun != 0 || p.space.width % kRun != 0)
      return launch_runs<T, kRun / 2>(p, stream);
  }
  const uint32_t line_rows = p.space.nested ? p.space.sizes[0].value() : p.space.count;
  const uint32_t batch_rows = p.cos.strides[0] == 0 && p.sin.strides[0] == 0 ? kMaxBatchRows<kRun> : 1;
  const RowPieces batches(p.space.count / line_rows, ceil_div(line_rows, batch_rows));

  constexpr uint32_t kMaxGridY = 65535;
  const uint32_t pieces = ceil_div(p.space.width, 2 * kRun), row_blocks = ceil_div(pieces, kPieceThreads);
  const uint32_t lanes = ceil_div(pieces, row_blocks), layers = ceil_div(row_blocks, kMaxGridY);
  const dim3 block(lanes, kPieceThreads / lanes);
  const dim3 grid(ceil_div(batches.count, block.y), ceil_div(row_blocks, layers), layers);
  return launch<rope_runs<T, kRun>>({grid, block}, stream, RunParams{p, line_rows, batch_rows, batches});
}

template <class T, class Table>
Status launch_vectors(const Rope& p, cudaStream_t stream) {
  return with_pairing(p.interleaved, p.full_tables, [&](auto interleaved, auto full_tables) {
    constexpr auto kKernel =
        rope_vectors<T, Table, decltype(interleaved)::value, decltype(full_tables)::value>;
    return launch_pieces<kKernel>(p, kPieceChannels, stream);
  });
}

template <class T>
Status launch_for(const Rope& p, cudaStream_t stream) {
  const auto tables_are = [&](DType type) { return p.cos.is_aligned_as(type) && p.sin.is_aligned_as(type); };
  if (p.pairs % kVectorSize == 0 && p.x.aligned && p.out.aligned) {
    if (tables_are(DType::kFloat32)) return launch_vectors<T, float>(p, stream);
    if (tables_are(p.x.dtype)) return launch_vectors<T, T>(p, stream);
  }
  return launch_runs<T, kVectorSize / 2>(p, stream);
}

}  // namespace

Status run_rope(const Rope& problem, cudaStream_t stream) {
  if (problem.x.dtype == DType::kFloat16) return launch_for<__half>(problem, stream);
  if (problem.x.dtype == DType::kBFloat16) return launch_for<__nv_bfloat16>(problem, stream);
  return launch_for<float>(problem, stream);
}

}  // namespace flash_ext
