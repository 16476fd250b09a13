#include "attention/passes/passes.h"
#include "common/element.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kChannelsPerThread = 4;

// blockIdx.y chooses dK or dV. Splits happen only with few keys in all, so 32-bit indices do.
template <DType kType>
__global__ void __launch_bounds__(kThreads)
    sum_partials_kernel(Problem problem, GradientTensor dk, GradientTensor dv, int splits) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const GradientTensor sums = blockIdx.y == 0 ? dk : dv;
  const unsigned pieces_per_row = sums.width / kChannelsPerThread;
  const unsigned piece = blockIdx.x * kThreads + threadIdx.x;
  const unsigned flat_row = piece / pieces_per_row;
  const int channel = piece % pieces_per_row * kChannelsPerThread;
  const int row = flat_row % problem.seqlen_k();
  const int head = flat_row / problem.seqlen_k() % problem.heads_kv;
  const int batch = flat_row / problem.seqlen_k() / problem.heads_kv;
  if (batch >= problem.batch) return;

  float4 total{};
  for (int split = 0; split < splits; ++split) {
    const float4 part = *reinterpret_cast<const float4*>(sums.partials.at(batch, head, row) +
                                                         split * sums.split_stride + channel);
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  *reinterpret_cast<uint2*>(sums.rounded.at(batch, head, row) + channel) = {
      pack_pair<kType>(total.x, total.y), pack_pair<kType>(total.z, total.w)};
}

}  // namespace

Status sum_partial_gradients(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const BackwardTensors tensors = plan.parts.in(params);
  const auto pieces =
      static_cast<unsigned>(max_of(tensors.dk.split_stride, tensors.dv.split_stride) / kChannelsPerThread);
  const LaunchShape shape{dim3(ceil_div<unsigned>(pieces, kThreads), 2), kThreads};
  return with_half_type(problem.dtype, [&](auto type) {
    return launch<sum_partials_kernel<type()>>(shape, stream, problem, tensors.dk, tensors.dv, plan.splits);
  });
}

}  // namespace flash_ext::attention
