#include "attention/passes/passes.h"
#include "attention/tile/row_terms.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kLanesPerRow = 4;  // which read one group of the residual
constexpr int kThreads = kLanesPerRow * kPassRows;
constexpr int kLoadsInFlight = 2;

// This lane's share of a query's rowsum(dO * O).
template <DType kType>
FLASH_EXT_DEVICE float partial_product(const BackwardParams& params, const QueryTerms& query) {
  constexpr int kStride = kLanesPerRow * kChannelsPerPiece;
  const int own = threadIdx.x % kLanesPerRow * kChannelsPerPiece, width = params.problem.dims.v;
  float sum = 0.f;
  for (int first = 0; first < width; first += kLoadsInFlight * kStride) {
    uint4 dout[kLoadsInFlight];
    OutputPiece out[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      dout[i] = query.dout_piece(first + i * kStride + own);
      out[i] = query.out_piece(first + i * kStride + own);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kStride < width) sum += out[i].dot<kType>(dout[i], params.out_residual != nullptr);
    }
  }
  return sum;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    prepare_backward_kernel(const __grid_constant__ BackwardParams params,
                            const __grid_constant__ Schedule schedule,
                            const __grid_constant__ BackwardTensors tensors) {
  // The last CTA does the waiting that is owed, by when the kernel before is long over.
  wait_for_earlier_kernels(schedule.overlaps_previous && blockIdx.x + 1 < gridDim.x);
  let_next_kernel_start();

  // Last rows first, so that the rows that the next kernel starts with are still in L2.
  const Problem& problem = params.problem;
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const int head = block % problem.heads_q;
  const BlockPlace place = schedule.place_of(block / problem.heads_q);
  if (!place.exists()) return;
  QueryTerms terms(params, tensors, place, head, place.first_row + threadIdx.x / kLanesPerRow);

  if (tensors.dq_sums.data != nullptr) {
    const int origin = padded_origin(problem, place.sequence, place.row_origin);
    const int rows = min_of(kPassRows, round_up(place.band.rows, kQueryAlignment) - place.first_row);
    float4* const sums = reinterpret_cast<float4*>(tensors.dq_sums.at(origin, head, place.first_row));
    for (int piece = threadIdx.x; piece < rows * problem.dims.qk / 4; piece += kThreads) sums[piece] = {};
  }

  const float product = partial_product<kType>(params, terms);
  terms.finish(sum_across_row(product));
  if (threadIdx.x % kLanesPerRow == 0) terms.write();
}

}  // namespace

Status prepare_backward(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  BackwardTensors tensors = plan.parts.in(params);
  tensors.summed_deltas = nullptr;  // They come later, and then replace these.
  return with_half_type(params.problem.dtype, [&](auto type) {
    return launch<prepare_backward_kernel<type()>>({dim3(plan.passes.ctas), kThreads}, stream, params,
                                                   plan.passes.schedule_in(params.workspace), tensors);
  });
}

}  // namespace flash_ext::attention
