#include "attention/passes/passes.h"
#include "attention/tile/softmax.cuh"
#include "common/element.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kLanesPerRow = 8;  // which read 128 adjacent bytes
constexpr int kThreads = kLanesPerRow * kPassRows;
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

struct Outputs {
  HeadTensor<float> terms, dq_sums;
  float* sink_shares;
  int* any_shift;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    prepare_backward_kernel(const __grid_constant__ BackwardParams params,
                            const __grid_constant__ Schedule schedule,
                            const __grid_constant__ Outputs outputs) {
  wait_for_earlier_kernels();
  let_next_kernel_start();

  // Last rows first, so that the rows that the next kernel starts with are still in L2.
  const Problem& problem = params.problem;
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const int head = block % problem.heads_q;
  const BlockPlace place = schedule.place_of(block / problem.heads_q);
  if (!place.exists()) return;
  const int padded = padded_origin(problem, place.sequence, place.row_origin);
  const int padded_rows = round_up(place.band.rows, kQueryAlignment);
  const int wanted_row = place.first_row + threadIdx.x / kLanesPerRow;
  const int row = min_of(wanted_row, place.band.rows - 1);  // Spare lanes stay for the shuffles.
  const int64_t index = row_index(problem, place.row_origin, head, row);
  const RowStats stats = params.row_stats[index];
  const float dlse = params.dlse != nullptr ? params.dlse[index] : 0.f;

  if (outputs.dq_sums.data != nullptr) {
    float4* const sums = reinterpret_cast<float4*>(outputs.dq_sums.at(padded, head, place.first_row));
    const int pieces =
        min_of(kPassRows, padded_rows - place.first_row) * static_cast<int>(outputs.dq_sums.row_stride) / 4;
    for (int piece = threadIdx.x; piece < pieces; piece += kThreads) sums[piece] = {};
  }

  const uint16_t* dout = params.dout.at(place.row_origin, head, row);
  float delta = partial_dot<kType>(dout, params.out.at(place.row_origin, head, row), problem.dims.v);
  if (params.out_residual.data != nullptr) {
    delta += partial_dot<kType>(dout, params.out_residual.at(place.row_origin, head, row), problem.dims.v);
  }
  delta = sum_across_row(delta + __shfl_xor_sync(kWholeWarp, delta, 4));
  delta -= dlse;

  const bool empty = stats.max == -INFINITY || row != wanted_row;
  const bool shifted = !empty && is_huge(stats.max * params.scale.base2);
  if (threadIdx.x % kLanesPerRow != 0 || wanted_row >= padded_rows) return;
  const float offset = shifted ? stats.log2_sum : stats.max * params.scale.base2 + stats.log2_sum;
  outputs.terms.at(padded, head, kOffset)[wanted_row] = empty ? INFINITY : offset;
  outputs.terms.at(padded, head, kDelta)[wanted_row] = empty ? 0.f : delta;
  outputs.terms.at(padded, head, kShift)[wanted_row] = shifted ? stats.max : 0.f;
  if (shifted) *outputs.any_shift = 1;

  // A sink has no value, so its dP is 0.
  if (outputs.sink_shares != nullptr && row == wanted_row) {
    const Sinks& sinks = params.options.sinks;
    const float score = sink_score(load_element(sinks.data, head, sinks.dtype), params.scale);
    const float weight = fast_exp2((score - stats.max) * params.scale.base2 - stats.log2_sum);
    outputs.sink_shares[sink_share_index(problem, place.row_origin, head, row)] =
        empty ? 0.f : -weight * delta;
  }
}

}  // namespace

Status prepare_backward(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  const BackwardTensors tensors = plan.parts.in(params);
  const Outputs outputs{tensors.terms, tensors.dq_sums, plan.parts.sink_shares.in<float>(params.workspace),
                        tensors.any_shift};
  return with_half_type(params.problem.dtype, [&](auto type) {
    return launch<prepare_backward_kernel<type()>>({dim3(plan.passes.ctas), kThreads}, stream, params,
                                                   plan.passes.schedule_in(params.workspace), outputs);
  });
}

}  // namespace flash_ext::attention
