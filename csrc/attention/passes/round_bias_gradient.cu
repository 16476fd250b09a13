#include "attention/passes/bias_table_walk.cuh"
#include "attention/passes/passes.h"
#include "common/element.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    round_bias_gradient_kernel(const float* sums, int64_t entries, int copies, void* gradient, DType dtype) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const int64_t entry = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (entry >= entries) return;
  double total = 0;
#pragma unroll 8
  for (int copy = 0; copy < copies; ++copy) total += sums[copy * entries + entry];
  store_element(gradient, entry, dtype, static_cast<float>(total));
}

// The table's rows are keys.
__global__ void __launch_bounds__(32 * TableBlock::kWarps)
    round_from_table_kernel(const __grid_constant__ Bias bias, float* sums, ScoreTensor gradient, Band band) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const TableBlock block{bias.by_key};
  if (!block.exists()) return;
  const int64_t start = block.start_in(gradient);
  const float4 halves[] = {block.own(sums, 0), block.own(sums, 1)};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int key = block.coords.row(i / 2 % 2), query = block.coords.col(i / 4 * 2 + i % 2);
    if (key >= band.cols || query >= band.rows) continue;
    store_element(gradient.data, start + query * gradient.query_stride + key * gradient.key_stride,
                  bias.dtype, reinterpret_cast<const float*>(halves)[i]);
  }
}

}  // namespace

Status round_bias_gradient(const BackwardParams& params, const BiasPlan& plan, cudaStream_t stream) {
  if (plan.like_table) {
    const Bias& bias = params.options.bias;
    const LaunchShape shape{dim3(ceil_div(bias.by_key.blocks(), TableBlock::kWarps)),
                            32 * TableBlock::kWarps};
    return launch<round_from_table_kernel>(shape, stream, bias, plan.sums.in<float>(params.workspace),
                                           params.dbias, params.problem.band);
  }
  const LaunchShape shape{static_cast<unsigned>(ceil_div<int64_t>(plan.entries, kThreads)), kThreads};
  return launch<round_bias_gradient_kernel>(shape, stream, plan.sums.in<float>(params.workspace),
                                            plan.entries, plan.copies, params.dbias.data,
                                            params.options.bias.dtype);
}

}  // namespace flash_ext::attention
