// Adds up the queries' shares of each sink's gradient, which come with the row terms. A CTA takes a head.
#include "attention/passes/passes.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads)
    sink_gradient_kernel(const float* shares, int64_t count, void* dsinks, DType dtype) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  float total = 0.f;
  for (int64_t i = threadIdx.x; i < count; i += kThreads) total += shares[blockIdx.x * count + i];
  total = TeamReducer().sum(total);
  if (threadIdx.x == 0) store_element(dsinks, blockIdx.x, dtype, total);
}

}  // namespace

Status make_sink_gradient(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  const Problem& problem = params.problem;
  return launch<sink_gradient_kernel>(
      {dim3(problem.heads_q), kThreads}, stream, plan.parts.sink_shares.in<float>(params.workspace),
      int64_t{problem.batch} * problem.seqlen_q(), params.dsinks, params.options.sinks.dtype);
}

}  // namespace flash_ext::attention
