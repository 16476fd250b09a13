// Turns fp32 sums into a gradient, with one rounding. Each thread takes one vector.
#include "common/pieces.cuh"
#include "common/vector.cuh"
#include "loss/loss.h"

namespace flash_ext {
namespace {

template <class T>
__global__ void __launch_bounds__(kPieceThreads) scale_sums(const __grid_constant__ InPieces<ScaledSums> p) {
  const uint32_t id = blockIdx.x * kPieceThreads + threadIdx.x;
  const auto [row, piece] = p.pieces.per_row.divide(id);
  const RowIndex index = p.space.locate(row);
  const int column = static_cast<int>(piece) * kVectorSize, width = id < p.pieces.count ? p.space.width : 0;
  const Row<T> sums(p.sums, index, width), out(p.out, index, width);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  const auto raw = sums.load(column);
  const float factor = *p.factor;
  const Vector values = sums.unpack(raw);
  out.store(column, make_vector([&](int i) { return values[i] * factor; }));
}

}  // namespace

Status run_scale_sums(const ScaledSums& problem, cudaStream_t stream) {
  return problem.sums.aligned && problem.out.aligned
             ? launch_pieces<scale_sums<AnyType>>(problem, kVectorSize, stream)
             : launch_pieces<scale_sums<Unaligned>>(problem, kVectorSize, stream);
}

}  // namespace flash_ext
