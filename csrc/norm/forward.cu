// Norm forward: a team reads its row into registers, measures it and writes it.
#include "common/launch.cuh"
#include "norm/normalize.cuh"
#include "norm/tiling.cuh"

namespace flash_ext {
namespace {

struct ForwardParams : NormForward {
  const RowStatistics* statistics;  // for rows of several tiles
};

// Left alone, ptxas gives some forms registers at the cost of a block. 0 leaves it alone.
template <class Config>
constexpr int min_blocks() {
  using T = typename Config::T;
  if (std::is_same_v<T, UnalignedHalves>) return 2;
  if (kIsUnaligned<T> && Config::kResidual && Config::kVectors == kFewVectors) return 2;
  if (Config::kModulated) return kTypeVaries<T> ? 0 : 2;
#if __CUDA_ARCH__ >= 800  // Turing has threads for only two blocks.
  if (std::is_same_v<T, __nv_bfloat16> && Config::kVectors == kFewVectors) return 3;
#endif
  if (std::is_same_v<T, __nv_bfloat16> && !Config::kResidual) return 2;
  return 0;
}

template <class Config>
__global__ void __launch_bounds__(kMaxNormThreads, min_blocks<Config>())
    norm_forward(const __grid_constant__ ForwardParams p) {
  using T = typename Config::T;
  constexpr int kVectors = Config::kVectors;
  constexpr bool kResidual = Config::kResidual, kModulated = Config::kModulated;
  const auto column = [](int k) { return tile_column<kVectors>(k); };
  const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  const int width = row < p.space.count ? p.space.width : 0;
  const RowIndex index = p.space.locate(row);
  const Row<T> x(p.x, index, width), out(p.out, index, width);
  const Row<T> residual(p.residual, index, width), sum(p.sum, index, width);
  const auto weight = Row<T>::optional(p.weight, index, width),
             shift = Row<T>::optional(p.shift, index, width);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  // Weight and shift are fetched with the row, so that their latency does not follow the reduction's. Where
  // they would take too many registers, they are fetched when they are used.
  constexpr bool kFetchLate = kModulated || std::is_same_v<T, UnalignedHalves> ? kVectors == kManyVectors
                                                                               : kResidual && kIsUnaligned<T>;
  RawVector<T> raw_x[kVectors], raw_residual[kVectors], raw_weight[kVectors], raw_shift[kVectors];
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    raw_x[k] = x.load(column(k));
    if constexpr (kResidual) raw_residual[k] = residual.load(column(k));
  }
  const auto fetch_weights = [&](int k) {
    raw_weight[k] = weight.load(column(k));
    if constexpr (kModulated) raw_shift[k] = shift.load(column(k));
  };
#pragma unroll
  for (int k = 0; k < kVectors && !kFetchLate; ++k) fetch_weights(k);

  Vector values[kVectors];
#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    values[k] = x.unpack(raw_x[k]);
    if constexpr (kResidual) {
      values[k] = add_residual(values[k], residual, raw_residual[k]);
      sum.store(column(k), values[k]);
    }
  }

  TeamReducer team;
  const bool measured = kVectors == kManyVectors && p.statistics != nullptr;
  RowStatistics statistics = measured ? p.statistics[row] : RowStatistics{};
  if (kModulated && p.centered) {
    if (!measured) {
      float total = 0.0f;
#pragma unroll
      for (int k = 0; k < kVectors; ++k) total += sum_of(values[k]);
      statistics.mean = team.sum(total) / p.space.width;
    }
#pragma unroll
    for (int k = 0; k < kVectors; ++k) values[k] = center(values[k], statistics.mean, x, column(k));
  }
  if (!measured) statistics.rstd = rstd_of<T>(p, values, team);

#pragma unroll
  for (int k = 0; k < kVectors; ++k) {
    if constexpr (kFetchLate) fetch_weights(k);
    Vector result = make_vector([&](int i) { return values[k][i] * statistics.rstd; });
    if (!kModulated && p.round_before_weight) result = x.rounded(result);
    result = weighted(result, weight.unpack(raw_weight[k]), p.weight_offset);
    if constexpr (kModulated) {
      const Vector addend = shift.unpack(raw_shift[k]);
      result = make_vector([&](int i) { return result[i] + addend[i]; });
    }
    out.store(column(k), result);
  }
}

struct ForwardGeometry {
  NormTiling tiling;
  dim3 block;
};

ForwardGeometry forward_geometry(const NormForward& problem) {
  // A thread's fixed costs, and not memory, bound the modulated form with a scale that rows share, and the
  // plain one at odd widths. Where a row lies plays no part, since the tiling decides the order of its sums.
  const bool odd_halves =
      problem.space.width % kVectorSize != 0 && all_halves(problem.x, problem.weight, problem.out);
  const bool fewer_threads = problem.form == NormForm::kModulated
                                 ? problem.weight.strides[0] == 0
                                 : problem.form == NormForm::kPlain && odd_halves;
  const int few_lanes = fewer_threads ? kWarpSize : problem.form == NormForm::kPlain ? 256 : kMaxNormThreads;
  const NormTiling tiling = norm_tiling(problem.space.width, few_lanes);
  return {tiling, team_block(tiling.lanes, fewer_threads ? 128 : 256)};
}

Status launch_forward(const NormForward& problem, const ForwardGeometry& geometry, float* workspace,
                      cudaStream_t stream) {
  const auto [tiling, block] = geometry;
  RowStatistics* statistics = tiling.tiles > 1 ? reinterpret_cast<RowStatistics*>(workspace) : nullptr;
  if (statistics != nullptr) {
    FLASH_EXT_RETURN_IF_ERROR(measure_wide_rows({problem, problem.residual, {}, statistics}, stream));
  }
  const LaunchShape shape = {dim3(ceil_div(problem.space.count, block.y), tiling.tiles), block};
  const ForwardParams params = {problem, statistics};
  const auto run = [&](auto config) { return launch<norm_forward<decltype(config)>>(shape, stream, params); };
  return with_norm_config(run, problem.form, tiling.vectors, problem.x, problem.weight, problem.residual,
                          problem.shift, problem.out, problem.sum);
}

}  // namespace

int64_t workspace_floats(const NormForward& problem) {
  return statistics_floats(problem.space, norm_tiling(problem.space.width).tiles);
}

Status run_norm(const NormForward& problem, float* workspace, cudaStream_t stream) {
  return launch_forward(problem, forward_geometry(problem), workspace, stream);
}

}  // namespace flash_ext
