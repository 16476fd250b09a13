#include "attention/passes/passes.h"
#include "attention/passes/sensitive_rows.cuh"
#include "attention/tile/residual.cuh"
#include "attention/tile/row_terms.cuh"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kThreads = kPassRows;  // Each writes one query's terms.
constexpr int kWarps = kThreads / 32;
constexpr int kAtOnce = 2;  // of a lane's rows, and of their groups of channels

// rowsum(dO * O) of kAtOnce rows, 8 apart. Four adjacent lanes share them, each with a piece of every group.
template <DType kType>
FLASH_EXT_DEVICE Floats<kAtOnce> multiply_rows(const BackwardParams& params, const BlockPlace& place,
                                               int head, int first_row) {
  const int width = params.problem.dims.v, lane = threadIdx.x % 4;
  const bool has_residual = params.out_residual != nullptr;
  const uint16_t *dout_rows[kAtOnce], *out_rows[kAtOnce];
  const uint2* residuals[kAtOnce];
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) {
    const int row = min(first_row + 8 * r, place.band.rows - 1);
    dout_rows[r] = params.dout.at(place.row_origin, head, row);
    out_rows[r] = params.out.at(place.row_origin, head, row);
    residuals[r] = residual_of(params, place.row_origin, head, row, lane);
  }

  Floats<kAtOnce> sums = {0.f, 0.f};
#pragma unroll 1
  for (int first = 0; first < width; first += kAtOnce * kResidualGroup) {
    uint4 left[kAtOnce][kAtOnce];
    OutputPiece right[kAtOnce][kAtOnce];
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) {
#pragma unroll
      for (int group = 0; group < kAtOnce; ++group, residuals[r] += residual_group_stride(params.problem)) {
        const int start = first + group * kResidualGroup, channel = start + lane * kChannelsPerPiece;
        left[r][group] = piece_or_zero(dout_rows[r], channel, width);
        right[r][group] = {piece_or_zero(out_rows[r], channel, width),
                           has_residual && start < width ? *residuals[r] : uint2{}};
      }
    }
#pragma unroll
    for (int r = 0; r < kAtOnce; ++r) {
#pragma unroll
      for (int group = 0; group < kAtOnce; ++group)
        sums[r] += right[r][group].dot<kType>(left[r][group], has_residual);
    }
  }
  return across_lanes<Sum>(sums, 4);
}

// By a CTA, for one block of queries.
template <DType kType>
FLASH_EXT_DEVICE void make_terms(const BackwardParams& params, const BackwardTensors& tensors,
                                 const BlockPlace& place, int head) {
  const Problem& problem = params.problem;
  // Of a warp's 32 rows, four adjacent lanes multiply every eighth, and each keeps one of the products.
  const int warp_row = place.first_row + uniform(threadIdx.x / 32) * 32,
            first_row = warp_row + threadIdx.x % 32 / 4;
  const int own = threadIdx.x % 4;
  const QueryTerms terms(params, place, head, first_row + 8 * own);

  if (tensors.dq_sums.data != nullptr) {
    const int origin = padded_origin(problem, place.sequence, place.row_origin);
    const int rows = min_of(kPassRows, round_up(place.band.rows, kQueryAlignment) - place.first_row);
    float4* const sums = reinterpret_cast<float4*>(tensors.dq_sums.at(origin, head, place.first_row));
    for (int piece = threadIdx.x; piece < rows * problem.dims.qk / 4; piece += kThreads) sums[piece] = {};
    __syncwarp();
  }

  float product = 0.f;
#pragma unroll 1
  for (int r = 0; r < 4 && warp_row + 8 * r < place.band.rows; r += kAtOnce) {
    const Floats<kAtOnce> products = multiply_rows<kType>(params, place, head, first_row + 8 * r);
    product = own == r ? products[0] : own == r + 1 ? products[1] : product;
  }
  terms.write(tensors, product);
}

// Among the CTAs that make terms, every third looks for sensitive rows, a block for each warp. That is a long
// chain of loads, which the others' work hides.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 8)
    prepare_backward_kernel(const __grid_constant__ BackwardParams params,
                            const __grid_constant__ Schedule schedule,
                            const __grid_constant__ BackwardTensors tensors, unsigned ctas_per_group) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  const unsigned group = blockIdx.x / ctas_per_group, member = blockIdx.x % ctas_per_group;
  const bool searches = member == kWarps;
  // Last rows first, so that the rows that the next kernel starts with are still in L2.
  const unsigned block =
      (gridDim.x / ctas_per_group - 1 - group) * kWarps + (searches ? uniform(threadIdx.x / 32) : member);
  const int head = block % params.problem.heads_q, slot = block / params.problem.heads_q;
  if (slot >= schedule.slots) return;
  const BlockPlace place = schedule.place_of(slot);
  if (!place.exists()) return;
  if (searches) {
    sensitivity::mark_run<kType>(params, tensors, place, head);
  } else {
    make_terms<kType>(params, tensors, place, head);
  }
}

}  // namespace

Status prepare_backward(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  const unsigned ctas_per_group = kWarps + (plan.deltas.ctas > 0);
  return with_half_type(params.problem.dtype, [&](auto type) {
    return launch<prepare_backward_kernel<type()>>(
        {ceil_div(plan.passes.ctas, kWarps) * ctas_per_group, kThreads}, stream, params,
        plan.passes.schedule_in(params.workspace), plan.parts.in(params), ctas_per_group);
  });
}

}  // namespace flash_ext::attention
