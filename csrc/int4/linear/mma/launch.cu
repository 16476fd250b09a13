#include "int4/linear/mma/kernel.cuh"

namespace flash_ext::linear::mma {
namespace {

constexpr int kAddThreads = 256;

template <DType kType>
__global__ void __launch_bounds__(kAddThreads)
    add_parts(const __grid_constant__ Problem problem, Groups groups, const float* parts, int splits) {
  const int outputs = problem.sizes.outputs;
  const int64_t count = int64_t{problem.sizes.tokens} * outputs;
  const int64_t index = int64_t{blockIdx.x} * kAddThreads + threadIdx.x;
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (index >= count) return;
  float sum = 0.0f;
#pragma unroll 4
  for (int split = 0; split < splits; ++split) sum += parts[split * count + index];
  store_element(problem.out, index, kType, sum);
  if (!isfinite(sum)) redo_unless_finite<kType>(problem, groups, index / outputs, index % outputs);
}

template <DType kType>
Status launch_add_parts(const Problem& problem, const float* parts, int splits, cudaStream_t stream) {
  const int64_t count = int64_t{problem.sizes.tokens} * problem.sizes.outputs;
  const LaunchShape shape = {dim3(ceil_div<int64_t>(count, kAddThreads)), kAddThreads};
  return launch<add_parts<kType>>(shape, stream, problem, Groups(problem), parts, splits);
}

// Steps down to the instance that the plan names.
template <DType kType, int kTokenTiles = kMaxTokenTiles, int kSquads = max_squads_for(kTokenTiles)>
Status launch_planned(const Problem& problem, const Plan& plan, float* parts, cudaStream_t stream) {
  if constexpr (kTokenTiles > 1) {
    if (plan.token_tiles < kTokenTiles)
      return launch_planned<kType, kTokenTiles / 2>(problem, plan, parts, stream);
  }
  if constexpr (kSquads > 1) {
    if (plan.squads < kSquads)
      return launch_planned<kType, kTokenTiles, kSquads - 1>(problem, plan, parts, stream);
  }
  using Planned = Block<kTokenTiles, step_columns_for(kTokenTiles), kSquads>;
  return launch_multiply<kType, Planned>(problem, plan, parts, stream);
}

}  // namespace

Status run(const Problem& problem, const Plan& plan, float* parts, cudaStream_t stream) {
  return with_half_type(problem.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    FLASH_EXT_RETURN_IF_ERROR(launch_planned<kType>(problem, plan, parts, stream));
    return plan.splits == 1 ? Status() : launch_add_parts<kType>(problem, parts, plan.splits, stream);
  });
}

}  // namespace flash_ext::linear::mma
