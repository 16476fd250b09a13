// Joins the parts that splits left, and stores the results. A row is one query of one head, and a team of
// threads is as wide as a head. Where rows are few, several teams share a row's parts.
#include "attention/passes/passes.h"
#include "attention/tile/partial_row.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

// Of every `stride`-th part from `first` on.
FLASH_EXT_DEVICE PartialRow join_parts(const ForwardParams& params, const SplitQueries& record, RowPlace at,
                                       int first, int stride) {
  constexpr int kAtOnce = MergePlan::kPartsAtOnce;
  PartialRow total;
  for (; first < record.count; first += stride * kAtOnce) {
    PartialRow loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * stride;
      if (index < record.count)
        loaded[i] =
            PartialRow::load_part(params, {at.head, record.line_of_part(index) + at.query, at.channel});
    }
    total.join_rows<kAtOnce>(kAtOnce, loaded, 1, params.scale.base2);
  }
  return total;
}

template <DType kType>
__global__ void __launch_bounds__(1024) merge_splits_kernel(const __grid_constant__ ForwardParams params) {
  extern __shared__ __align__(16) char merge_shared_bytes[];
  PartialRow* const own =
      reinterpret_cast<PartialRow*>(merge_shared_bytes) + threadIdx.y * blockDim.x + threadIdx.x;
  const Parts& parts = params.parts;
  const unsigned heads = params.problem.heads_q;
  const unsigned rows_per_record = heads * parts.most_queries;
  let_next_kernel_start();
  if (parts.records_used != nullptr) wait_for_earlier_kernels();
  const uint64_t rows =
      (parts.records_used != nullptr ? *parts.records_used : parts.record_count) * uint64_t{rows_per_record};
  // The number of teams decides the order of the sums, so with fixed splits a row always has one.
  const unsigned rows_at_once = params.problem.num_splits > 0
                                    ? blockDim.y
                                    : clamped<uint64_t>(ceil_div<uint64_t>(rows, gridDim.x), 1, blockDim.y);
  const int teams = blockDim.y / rows_at_once, team = threadIdx.y % teams;

  for (uint64_t first = blockIdx.x * rows_at_once; first < rows; first += gridDim.x * rows_at_once) {
    const uint64_t row = first + threadIdx.y / teams;
    const bool exists = threadIdx.y / teams < rows_at_once && row < rows;
    const SplitQueries* const of_row = opaque(parts.records + (exists ? row / rows_per_record : 0));
    const unsigned in_record = row % rows_per_record;
    RowPlace at{static_cast<int>(in_record % heads), static_cast<int>(in_record / heads),
                static_cast<int>(threadIdx.x) * PartialRow::kChannels};
    wait_for_earlier_kernels();  // As late as can be.
    const SplitQueries record = *of_row;
    const bool is_real = exists && record.count > 1 && at.query < record.queries;
    PartialRow total;
    if (is_real) total = join_parts(params, record, at, team, teams);
    if (teams > 1 && (rows_at_once > 1 || is_real)) {
      *own = total;
      __syncthreads();  // A row's first team waits for the others,
      if (team == 0 && is_real)
        total.join_rows<4>(min(teams, record.count) - 1, own + blockDim.x, blockDim.x, params.scale.base2);
      if (first + gridDim.x * rows_at_once < rows)
        __syncthreads();  // who wait for it before they write again.
    }
    at.query += record.first_query;
    if (is_real && team == 0) total.store_results<kType, true>(params, record.sequence, record.origin, at);
  }
  wait_for_earlier_kernels();
}

}  // namespace

Status merge_splits(const ForwardParams& params, const MergePlan& plan, cudaStream_t stream) {
  const dim3 block(params.problem.dims.v / PartialRow::kChannels, plan.teams);
  const LaunchShape shape{dim3(plan.ctas), block, static_cast<int>(block.x * block.y * sizeof(PartialRow))};
  return with_half_type(params.problem.dtype, [&](auto type) {
    return launch<merge_splits_kernel<decltype(type)::value>>(shape, stream, params);
  });
}

}  // namespace flash_ext::attention
