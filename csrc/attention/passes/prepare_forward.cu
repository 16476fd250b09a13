#include <cmath>

#include "attention/passes/passes.h"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kThreads = 256;

__global__ void reset_counter_kernel(int* counter) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  *counter = 0;
}

__global__ void fill_empty_rows_kernel(ForwardParams params, int64_t rows) {
  wait_for_earlier_kernels();
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row >= rows) return;
  params.lse[row] = -INFINITY;
  if (params.row_stats != nullptr) params.row_stats[row] = {-INFINITY, -INFINITY};
  // Outputs are contiguous in either layout, and all their rows are alike here.
  const int pieces = params.problem.dims.v / 8;
  for (int piece = 0; piece < pieces; ++piece) {
    reinterpret_cast<uint4*>(params.out.data)[row * pieces + piece] = {};
    if (params.out_residual.data != nullptr)
      reinterpret_cast<uint4*>(params.out_residual.data)[row * pieces + piece] = {};
  }
}

}  // namespace

Status reset_ticket_counter(int* counter, cudaStream_t stream) {
  return launch<reset_counter_kernel>({1, 1}, stream, counter);
}

Status fill_empty_rows(const ForwardParams& params, cudaStream_t stream) {
  const int64_t rows = row_index(params.problem, params.problem.batch, 0, 0);
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(rows, kThreads));
  return launch<fill_empty_rows_kernel>({blocks, kThreads}, stream, params, rows);
}

}  // namespace flash_ext::attention
