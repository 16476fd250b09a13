// A block finishes one query of one head. Its teams, each as wide as the head, share the parts.
#include "attention/passes/cache_passes.h"
#include "attention/tile/partial_row.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kPartsInFlight = 4;

template <DType kType>
__global__ void __launch_bounds__(1024)
    merge_splits_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ Splits splits) {
  extern __shared__ __align__(16) char merge_shared_bytes[];
  const Problem& problem = params.problem;
  const int row = blockIdx.x / problem.seqlen_q(), record = row / problem.heads_q;
  const RowPlace at{row % problem.heads_q, static_cast<int>(blockIdx.x % problem.seqlen_q()),
                    static_cast<int>(threadIdx.x) * PartialRow::kChannels};
  const int team = threadIdx.y, teams = blockDim.y;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const SequenceParts parts = splits.parts[record];
  if (parts.count <= 1) return;

  PartialRow total;
  for (int first = team; first < parts.count; first += teams * kPartsInFlight) {
    PartialRow loaded[kPartsInFlight];
#pragma unroll
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int part = first + i * teams, slot = splits.slot_of(parts.first_worker + part, part == 0);
      if (part < parts.count) loaded[i] = PartialRow::load_part(problem, splits, slot, at);
    }
#pragma unroll
    for (const PartialRow& part : loaded) total.join(part, params.scale.base2);
  }

  PartialRow* const of_teams = reinterpret_cast<PartialRow*>(merge_shared_bytes) + threadIdx.x;
  of_teams[team * blockDim.x] = total;
  __syncthreads();  // The first team waits for the others.
  if (team != 0) return;
  for (int other = 1; other < teams; ++other) total.join(of_teams[other * blockDim.x], params.scale.base2);
  total.store_results<kType>(params, parts.sequence, at);
}

}  // namespace

Status merge_splits(const DecodeParams& params, const DecodePlan& plan, cudaStream_t stream) {
  const Problem& problem = params.problem;
  const dim3 block(problem.dims.v / PartialRow::kChannels, plan.merge_teams);
  const LaunchShape shape{dim3(plan.records * problem.heads_q * problem.seqlen_q()), block,
                          static_cast<int>(block.x * block.y * sizeof(PartialRow))};
  return with_half_type(problem.dtype, [&](auto type) {
    return launch<merge_splits_kernel<decltype(type)::value>>(shape, stream, ForwardParams(params),
                                                              plan.splits_in(params.workspace));
  });
}

}  // namespace flash_ext::attention
