#include "common/launch.cuh"
#include "common/reduce.cuh"
#include "norm/statistics.cuh"

namespace flash_ext {
namespace {

constexpr int kThreads = 512;

// A block walks along one row.
template <class T>
__global__ void __launch_bounds__(kThreads) measure_rows(const __grid_constant__ WideRows p) {
  constexpr int kStep = kThreads * kVectorSize;
  const int first = threadIdx.x * kVectorSize, width = p.space.width;
  const RowIndex index = p.space.locate(blockIdx.x);
  const Row<T> x(p.x, index, width);
  const auto residual = Row<T>::optional(p.residual, index, width);
  const auto dout = Row<T>::optional(p.dout, index, width);
  const auto weight = Row<T>::optional(p.weight, index, p.dout.data != nullptr ? width : 0);
  TeamReducer team;
  wait_for_earlier_kernels();
  let_next_kernel_start();

  float mean = 0.0f;
  if (p.centered) {
    for (int column = first; column < width; column += kStep) mean += sum_of(x.unpack(x.load(column)));
    mean = team.sum(mean) / width;
  }

  Floats<3> sums = {};
  for (int column = first; column < width; column += kStep) {
    const auto raw_x = x.load(column), raw_residual = residual.load(column);
    const auto raw_dout = dout.load(column), raw_weight = weight.load(column);
    Vector c = center(x.unpack(raw_x), mean, x, column);
    if (p.residual.data != nullptr) c = add_residual(c, residual, raw_residual);
    const Vector g = weighted(dout.unpack(raw_dout), weight.unpack(raw_weight), p.weight_offset);
    sums = {sums[0] + dot(c, c), sums[1] + dot(g, c), sums[2] + sum_of(g)};
  }
  sums = team.reduce<Sum>(sums);
  if (threadIdx.x > 0) return;
  RowStatistics statistics = statistics_of(p, mean, sums[0], sums[1], sums[2]);
  repair_overflow<T>(statistics, p, p.residual.data != nullptr ? &p.residual : nullptr, &p.dout, blockIdx.x);
  p.statistics[blockIdx.x] = statistics;
}

}  // namespace

Status measure_wide_rows(const WideRows& rows, cudaStream_t stream) {
  const auto run = [&](auto type) {
    return launch<measure_rows<decltype(type)>>({rows.space.count, kThreads}, stream, rows);
  };
  return with_row_type(run, rows.x, rows.weight, rows.residual, rows.dout);
}

}  // namespace flash_ext
