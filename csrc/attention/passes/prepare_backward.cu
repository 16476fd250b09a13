#include "attention/passes/passes.h"
#include "attention/passes/sensitive_rows.cuh"
#include "attention/registry.h"
#include "attention/tile/residual.cuh"
#include "attention/tile/row_terms.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kLanesPerRow = 4;  // each with a piece of every group of channels
constexpr int kThreads = kLanesPerRow * kPassRows, kWarps = kThreads / 32;
constexpr int kGroupsAtOnce = 2;
#if __CUDA_ARCH__ == 900
constexpr int kCtasPerSm = 5;  // Its memory needs that many loads in flight.
#else
constexpr int kCtasPerSm = 3;
#endif

// rowsum(dO * O), by the lanes of a row.
template <DType kType>
FLASH_EXT_DEVICE float multiply_row(const BackwardParams& params, int origin, int head, int row) {
  const int width = params.problem.dims.v, lane = threadIdx.x % kLanesPerRow;
  const bool has_residual = params.out_residual != nullptr;
  const uint16_t *const dout = params.dout.at(origin, head, row), *const out =
                                                                      params.out.at(origin, head, row);
  const uint2* residual = residual_of(params, origin, head, row, lane);

  float sum = 0.f;
#pragma unroll 1
  for (int first = 0; first < width; first += kGroupsAtOnce * kResidualGroup) {
    uint4 left[kGroupsAtOnce];
    OutputPiece right[kGroupsAtOnce];
#pragma unroll
    for (int group = 0; group < kGroupsAtOnce; ++group, residual += residual_group_stride(params.problem)) {
      const int start = first + group * kResidualGroup, channel = start + lane * kChannelsPerPiece;
      left[group] = piece_or_zero(dout, channel, width);
      right[group] = {piece_or_zero(out, channel, width),
                      has_residual && start < width ? *residual : uint2{}};
    }
#pragma unroll
    for (int group = 0; group < kGroupsAtOnce; ++group) {
      if (first + group * kResidualGroup < width) sum += right[group].dot<kType>(left[group], has_residual);
    }
  }
  return sum_across_row(sum);
}

FLASH_EXT_DEVICE void clear_dq_sums(const Problem& problem, const HeadTensor<float>& dq_sums,
                                    const BlockPlace& place, int head) {
  if (dq_sums.data == nullptr) return;
  const int origin = padded_origin(problem, place.sequence, place.row_origin);
  const int rows = min_of(kPassRows, round_up(place.band.rows, kQueryAlignment) - place.first_row);
  float4* const sums = reinterpret_cast<float4*>(dq_sums.at(origin, head, place.first_row));
  for (int piece = threadIdx.x; piece < rows * problem.dims.qk / 4; piece += kThreads) sums[piece] = {};
  __syncwarp();
}

// Where a block of keys stores dQ itself, it passes over the queries that see none of them.
FLASH_EXT_DEVICE void clear_unseen_dq(const BackwardParams& params, const BlockPlace& place, int head) {
  const int row = place.first_row + threadIdx.x / kLanesPerRow;
  const bool may_be_unseen =
      params.problem.has_mask || params.problem.has_key_range || place.band.seen_by(row).empty();
  if (row < place.band.rows && may_be_unseen) {
    const uint32_t pair = place.band.is_wrong() ? ~0u : 0u;  // NaN in either type
    uint4* const pieces = reinterpret_cast<uint4*>(params.dq.at(place.row_origin, head, row));
#pragma unroll 1
    for (int piece = threadIdx.x % kLanesPerRow; piece * kChannelsPerPiece < params.problem.dims.qk;
         piece += kLanesPerRow)
      pieces[piece] = {pair, pair, pair, pair};
  }
  __syncwarp();
}

// By a CTA, for one block of queries. The terms take many instructions, so one thread makes those of a query.
template <DType kType>
FLASH_EXT_DEVICE void make_terms(const BackwardParams& params, const BackwardTensors& tensors,
                                 const BlockPlace& place, int head) {
  __shared__ float products[kPassRows];
  const QueryTerms terms(params, place, head, place.first_row + threadIdx.x % kPassRows);
  if (place.band.cols <= tensors.most_unsummed_keys) {
    clear_unseen_dq(params, place, head);
  } else {
    clear_dq_sums(params.problem, tensors.dq_sums, place, head);
  }
  const int own = threadIdx.x / kLanesPerRow;
  const float product =
      multiply_row<kType>(params, place.row_origin, head, min(place.first_row + own, place.band.rows - 1));
  if (threadIdx.x % kLanesPerRow == 0) products[own] = product;
  __syncthreads();  // The first warps wait for all products.
  if (threadIdx.x < kPassRows) terms.write(tensors, products[threadIdx.x]);
}

// For each kWarps CTAs that make terms, one looks for sensitive rows, a block for each warp. That is a long
// chain of loads, which only the others' work hides. So those CTAs are spread over the launch's first half.
// Both kinds take the last rows first, so that the rows that the next kernel starts with are still in L2.
template <DType kType>
FLASH_EXT_DEVICE void prepare(const BackwardParams& params, const Schedule& schedule,
                              const BackwardTensors& tensors, Divisor heads, unsigned searchers,
                              unsigned index) {
  constexpr unsigned kSpacing = kWarps / 2;
  const bool searches = index % kSpacing == 0 && index / kSpacing < searchers;
  const unsigned earlier_searchers = min(ceil_div(index, kSpacing), searchers);
  const unsigned from_end =
      searches ? earlier_searchers * kWarps + uniform(threadIdx.x / 32) : index - earlier_searchers;
  const auto [slot, head] = heads.divide(searchers * kWarps - 1 - from_end);
  if (slot >= schedule.slots) return;
  const BlockPlace place = schedule.place_of(slot);
  if (!place.exists()) return;
  if (!searches) {
    make_terms<kType>(params, tensors, place, head);
  } else if (tensors.sensitive != nullptr) {
    sensitivity::mark_run<kType>(params, tensors, place, head);
  }
}

template <DType kType, bool kMayIdle>
__global__ void __launch_bounds__(kThreads, kMayIdle ? 3 : kCtasPerSm)
    prepare_backward_kernel(const __grid_constant__ BackwardParams params,
                            const __grid_constant__ Schedule schedule,
                            const __grid_constant__ BackwardTensors tensors, Divisor heads, int searchers) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (!kMayIdle) return prepare<kType>(params, schedule, tensors, heads, searchers, blockIdx.x);
  if (schedule.is_idle()) return;
  for (int index = blockIdx.x; index < searchers * (kWarps + 1); index += gridDim.x) {
    prepare<kType>(params, schedule, tensors, heads, searchers, index);
    __syncthreads();  // The next block's products wait for the readers of this one's.
  }
}

}  // namespace

Status prepare_backward(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  const Schedule schedule = plan.passes.schedule_in(params.workspace);
  const int searchers = ceil_div(plan.passes.ctas, kWarps), items = searchers * (kWarps + 1);
  return with_half_type(params.problem.dtype, [&](auto type) {
    return with_flag(schedule.has_work != nullptr, [&](auto may_idle) {
      return launch<prepare_backward_kernel<type(), may_idle()>>(
          {dim3(pass_ctas(schedule, items)), kThreads}, stream, params, schedule, plan.parts.in(params),
          Divisor(params.problem.heads_q), searchers);
    });
  });
}

}  // namespace flash_ext::attention
