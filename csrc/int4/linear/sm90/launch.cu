#include "int4/linear/sm90/kernel.cuh"

namespace flash_ext::linear::sm90 {
namespace {

// A dense matrix of 16-bit elements.
Status describe(CUtensorMap& map, const void* data, cuuint64_t rows, cuuint64_t row_bytes,
                cuuint32_t box_rows, cuuint32_t box_bytes) {
  return encode_tensor_map(map, data, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                           {2, {row_bytes / 2, rows}, {row_bytes}, {box_bytes / 2, box_rows}},
                           box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
}

template <class Shared>
Status launch_multiply(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  const auto& [tokens, outputs, width] = problem.sizes;
  Params params{
      {}, {}, problem, plan, Groups(problem), plan.columns_per_split(width), min_of(plan.tokens, tokens)};
  FLASH_EXT_RETURN_IF_ERROR(describe(params.x, problem.x, tokens, 2ul * width, params.loaded_tokens,
                                     2 * Shared::XTile::kPanelWidth));
  FLASH_EXT_RETURN_IF_ERROR(describe(params.codes, problem.weight.packed, outputs, width / 2, plan.rows(),
                                     Shared::kStepColumns / 2));
  const dim3 grid(ceil_div(outputs, plan.rows()), plan.splits, ceil_div(tokens, plan.tokens));
  return launch<multiply<Shared>>(
      {grid, dim3(Threads<Shared>::count(plan.consumers)), kSharedBytes<Shared>, true}, stream, params);
}

// Steps down to the instance that the plan names.
template <DType kType, int kTokens = kMostTokens>
Status launch_planned(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  if constexpr (kTokens > kLeastTokens) {
    if (plan.tokens < kTokens) return launch_planned<kType, kTokens / 2>(problem, plan, stream);
  }
  return launch_multiply<Shared<kType, kTokens>>(problem, plan, stream);
}

}  // namespace

Status run(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  return with_half_type(
      problem.dtype, [&](auto type) { return launch_planned<decltype(type)::value>(problem, plan, stream); });
}

}  // namespace flash_ext::linear::sm90
