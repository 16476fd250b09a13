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

}  // namespace

Status round_bias_gradient(const BackwardParams& params, const BiasPlan& plan, cudaStream_t stream) {
  const LaunchShape shape{static_cast<unsigned>(ceil_div<int64_t>(plan.entries, kThreads)), kThreads};
  return launch<round_bias_gradient_kernel>(shape, stream, plan.sums.in<float>(params.workspace),
                                            plan.entries, plan.copies, params.dbias.data,
                                            params.options.bias.dtype);
}

}  // namespace flash_ext::attention
