#include "attention/passes/passes.h"
#include "attention/tile/store.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention {
namespace {

constexpr int kThreads = kPassRows / 16 * 32;
constexpr int kChannels = 64;  // at a time

struct Rounding {
  Problem problem;
  HeadTensor<float> sums;
  HalfTensor dq;
  float scale;
  bool in_fours;
  int most_unsummed_keys;
};

template <DType kType>
FLASH_EXT_DEVICE void round_block(Rounding args, const Schedule& schedule, unsigned index) {
  auto [problem, sums, dq, scale, in_fours, most_unsummed_keys] = args;
  const int head = index % problem.heads_q;
  const BlockPlace place = schedule.place_of(index / problem.heads_q);
  const int row = place.first_row + threadIdx.x / 32 * 16;
  if (!place.exists() || row >= place.band.rows || place.band.cols <= most_unsummed_keys) return;
  if (place.band.is_wrong()) scale = NAN;

  const float* pieces = sums.at(padded_origin(problem, place.sequence, place.row_origin), head, row) +
                        threadIdx.x % 32 * (in_fours ? 4 : 1);
  for (int width = problem.dims.qk; width > 0; width -= kChannels, dq.data += kChannels) {
    Fragment<16, kChannels> values;
#pragma unroll
    for (int piece = 0; piece < kChannels / 8; ++piece, pieces += 128) {
      const float4 sum = piece * 8 >= width ? float4{}
                         : in_fours         ? __ldcs(reinterpret_cast<const float4*>(pieces))
                                            : float4{pieces[0], pieces[32], pieces[64], pieces[96]};
      auto& [a, b, c, d] = values.blocks[0][piece];
      a = sum.x * scale, b = sum.y * scale, c = sum.z * scale, d = sum.w * scale;
    }
    store_rounded<kType>(values, dq, {place.row_origin, head, row, place.band.rows, width});
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    round_query_gradient_kernel(Rounding args, const __grid_constant__ Schedule schedule, int items) {
  wait_for_earlier_kernels();
  let_next_kernel_start();
  if (schedule.is_idle()) return;
  // Last entries first, since their sums are still in L2.
  for (int index = items - 1 - blockIdx.x; index >= 0; index -= gridDim.x)
    round_block<kType>(args, schedule, index);
}

}  // namespace

Status round_query_gradient(const BackwardParams& params, const BackwardPlan& plan, cudaStream_t stream) {
  const Schedule schedule = plan.passes.schedule_in(params.workspace);
  const Rounding args{params.problem,     plan.parts.in(params).dq_sums, params.dq, params.gradient_scale,
                      plan.sums_in_fours, plan.parts.most_unsummed_keys};
  return with_half_type(params.problem.dtype, [&](auto type) {
    return launch<round_query_gradient_kernel<type()>>(
        {dim3(pass_ctas(schedule, plan.passes.ctas)), kThreads}, stream, args, schedule, plan.passes.ctas);
  });
}

}  // namespace flash_ext::attention
