#include "attention/passes/passes.h"
#include "attention/tile/softmax.cuh"
#include "common/element.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kLanesPerRow = 4;
constexpr int kRowsPerBlock = 64;
constexpr int kChannelsPerLoad = 8;
constexpr int kLoadsInFlight = 2;

FLASH_EXT_DEVICE uint4 load_or_zero(const uint16_t* row, int channel, int width) {
  return channel < width ? *reinterpret_cast<const uint4*>(row + channel) : uint4{};
}

template <DType kType>
FLASH_EXT_DEVICE float dot(uint4 a, uint4 b) {
  const auto pair = [](uint32_t x, uint32_t y) {
    const float2 left = unpack_pair<kType>(x);
    const float2 right = unpack_pair<kType>(y);
    return fmaf(left.x, right.x, left.y * right.y);
  };
  return (pair(a.x, b.x) + pair(a.y, b.y)) + (pair(a.z, b.z) + pair(a.w, b.w));
}

// This lane's share of the dot product of two rows.
template <DType kType>
FLASH_EXT_DEVICE float partial_dot(const uint16_t* a, const uint16_t* b, int width) {
  constexpr int kStride = kLanesPerRow * kChannelsPerLoad;
  float sum = 0.f;
  for (int first = threadIdx.x % kLanesPerRow * kChannelsPerLoad; first < width;
       first += kLoadsInFlight * kStride) {
    uint4 left[kLoadsInFlight], right[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      left[i] = load_or_zero(a, first + i * kStride, width);
      right[i] = load_or_zero(b, first + i * kStride, width);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) sum += dot<kType>(left[i], right[i]);
  }
  return sum;
}

template <DType kType>
__global__ void __launch_bounds__(kLanesPerRow* kRowsPerBlock)
    prepare_backward_kernel(BackwardParams params, HeadTensor<float> terms, int* ticket_counters) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (blockIdx.x == 0 && threadIdx.x < BackwardWorkspace::kMaxLaunches) ticket_counters[threadIdx.x] = 0;

  // Last rows first, so that the rows that the next kernel starts with are still in L2.
  const Problem& problem = params.problem;
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const unsigned row_blocks = ceil_div(problem.seqlen_q(), kRowsPerBlock);
  const int head = block % problem.heads_q;
  const int batch = block / problem.heads_q / row_blocks;
  const int wanted_row = block / problem.heads_q % row_blocks * kRowsPerBlock + threadIdx.x / kLanesPerRow;
  const int row = min_of(wanted_row, problem.seqlen_q() - 1);  // Spare lanes stay for the shuffles.
  const int64_t index = row_index(problem, batch, head, row);
  const RowStats stats = params.row_stats[index];

  const uint16_t* dout = params.dout.at(batch, head, row);
  float delta = partial_dot<kType>(dout, params.out.at(batch, head, row), problem.dims.v);
  if (params.out_residual.data != nullptr) {
    delta += partial_dot<kType>(dout, params.out_residual.at(batch, head, row), problem.dims.v);
  }
  delta = sum_across_row(delta);
  if (threadIdx.x % kLanesPerRow != 0 || row != wanted_row) return;

  const bool empty = stats.max == -INFINITY;
  const bool shifted = !empty && is_huge(stats.max * params.scale.base2);
  const float offset = shifted ? stats.log2_sum : stats.max * params.scale.base2 + stats.log2_sum;
  if (params.dlse != nullptr) delta -= params.dlse[index];
  terms.at(batch, head, kOffset)[row] = empty ? INFINITY : offset;
  terms.at(batch, head, kDelta)[row] = empty ? 0.f : delta;
  terms.at(batch, head, kShift)[row] = shifted ? stats.max : 0.f;
}

}  // namespace

Status prepare_backward(const BackwardParams& params, const BackwardWorkspace& workspace,
                        cudaStream_t stream) {
  const Problem& problem = params.problem;
  const unsigned blocks = problem.batch * problem.heads_q * ceil_div(problem.seqlen_q(), kRowsPerBlock);
  const LaunchShape shape{blocks, kLanesPerRow * kRowsPerBlock};
  const HeadTensor<float> terms = workspace.terms(params);
  int* const counters = workspace.ticket_counters(params);
  return problem.dtype == DType::kFloat16
             ? launch<prepare_backward_kernel<DType::kFloat16>>(shape, stream, params, terms, counters)
             : launch<prepare_backward_kernel<DType::kBFloat16>>(shape, stream, params, terms, counters);
}

}  // namespace flash_ext::attention
