// A team holds a row, and each of its threads one piece of a head.
#include "common/launch.cuh"
#include "norm/normalize.cuh"
#include "rope/qk_norm_rope.h"
#include "rope/rotation.cuh"

namespace flash_ext {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kMaxThreads = 384;  // Two such blocks leave a thread the 80 registers that fp32 tables take.

struct Params : QkNormRope {
  Divisor pieces_per_head;
  // The sides take turns for this many blocks each, so that L2 still has the tables when the second reads
  // them.
  uint32_t turns;
  uint32_t longer_side;  // which has the remaining blocks
};

template <class T, class Table, bool kInterleaved, bool kFullTables>
__global__ void __launch_bounds__(kMaxThreads, 2) qk_norm_rope(const __grid_constant__ Params p) {
  const bool in_turns = blockIdx.x < 2 * p.turns;
  const RotatedNorm& side = p.sides[in_turns ? blockIdx.x % 2 : p.longer_side];
  const uint32_t row = (in_turns ? blockIdx.x / 2 : blockIdx.x - p.turns) * blockDim.y + threadIdx.y;
  const auto [head, piece_in_head] = p.pieces_per_head.divide(threadIdx.x);
  const Piece piece(piece_in_head, p.pairs);
  const int head_start = head * p.head_dim;
  const int width = row < side.space.count && head_start < side.space.width ? side.space.width : 0;
  const RowIndex index = side.space.locate(row);
  const Row<T> x(side.x, index, width), out(side.out, index, width);
  const auto weight = Row<T>::optional(side.weight, flat_index(0), width);
  const int table_width = piece.rotated ? width : 0;
  const Row<Table> cos(side.cos, index, table_width), sin(side.sin, index, table_width);
  const auto column = [&](int v) { return head_start + piece.columns[v]; };
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const RawVector<T> raw_x[2] = {x.load(column(0)), x.load(column(1))};
  const RawVector<T> raw_weight[2] = {weight.load(column(0)), weight.load(column(1))};
  const PieceRotation<Table, kInterleaved, kFullTables> rotation(cos, sin, piece);

  Vector values[2] = {x.unpack(raw_x[0]), x.unpack(raw_x[1])};
  TeamReducer team;
  const float rstd = rstd_of<T>(side, values, team);
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    Vector normalized = make_vector([&](int i) { return values[v][i] * rstd; });
    if (p.round_before_weight) normalized = x.rounded(normalized);
    values[v] = x.rounded(weighted(normalized, weight.unpack(raw_weight[v]), side.weight_offset));
  }
  if (piece.rotated) rotation.apply(values, /*transposed=*/false);
  out.store(column(0), values[0]);
  out.store(column(1), values[1]);
}

template <class T, class Table>
Status launch_for(const QkNormRope& problem, cudaStream_t stream) {
  const dim3 block = team_block(problem.sides[0].space.width / kPieceChannels, kBlockThreads);
  const uint32_t q_blocks = ceil_div(problem.sides[0].space.count, block.y);
  const uint32_t k_blocks = ceil_div(problem.sides[1].space.count, block.y);
  const Params params = {problem, Divisor(problem.head_dim / kPieceChannels), min_of(q_blocks, k_blocks),
                         k_blocks > q_blocks};
  return with_pairing(problem.interleaved, problem.full_tables, [&](auto interleaved, auto full_tables) {
    constexpr auto kKernel =
        qk_norm_rope<T, Table, decltype(interleaved)::value, decltype(full_tables)::value>;
    return launch<kKernel>({q_blocks + k_blocks, block}, stream, params);
  });
}

template <class T>
Status launch_for_tables(const QkNormRope& problem, cudaStream_t stream) {
  if (problem.sides[0].cos.dtype == DType::kFloat32) return launch_for<T, float>(problem, stream);
  return launch_for<T, T>(problem, stream);
}

}  // namespace

bool has_kernel(const QkNormRope& problem) {
  const DType dtype = problem.sides[0].x.dtype;
  const DType table_dtype = problem.sides[0].cos.dtype == DType::kFloat32 ? DType::kFloat32 : dtype;
  const auto suits = [&](const RotatedNorm& side) {
    return side.x.is_aligned_as(dtype) && side.weight.is_aligned_as(dtype) &&
           side.cos.is_aligned_as(table_dtype) && side.sin.is_aligned_as(table_dtype) &&
           side.space.width <= kMaxThreads * kPieceChannels;
  };
  return size_of(dtype) == 2 && problem.head_dim % kPieceChannels == 0 && problem.pairs % kVectorSize == 0 &&
         suits(problem.sides[0]) && suits(problem.sides[1]);
}

Status run_qk_norm_rope(const QkNormRope& problem, cudaStream_t stream) {
  if (problem.sides[0].x.dtype == DType::kFloat16) return launch_for_tables<__half>(problem, stream);
  return launch_for_tables<__nv_bfloat16>(problem, stream);
}

}  // namespace flash_ext
