// How the norm kernels lay a row over threads, and which instances of them exist.
#pragma once

#include "common/reduce.cuh"
#include "common/unaligned_halves.cuh"
#include "norm/norm.h"

namespace flash_ext {

constexpr int kMaxNormThreads = 512;
constexpr int kFewVectors = 2, kManyVectors = 4;  // of a row, in each thread's registers

// A team holds one tile of a row in registers. Up to 16,384 elements, that is the whole row.
// A row of several tiles has over half of kMaxNormThreads as lanes, so its blocks hold one team.
struct NormTiling {
  int vectors;
  int lanes;
  int tiles;
};

// Teams of over `few_lanes` take more vectors in each thread instead.
inline NormTiling norm_tiling(int width, int few_lanes = kMaxNormThreads) {
  const int row_vectors = ceil_div(width, kVectorSize);
  const int vectors = row_vectors <= kFewVectors * few_lanes ? kFewVectors : kManyVectors;
  const int tiles = ceil_div(row_vectors, vectors * kMaxNormThreads);
  return {vectors, ceil_div(row_vectors, vectors * tiles), tiles};
}

// The column of this thread's k-th vector. Neighbouring threads take neighbouring vectors.
template <int kVectors>
FLASH_EXT_DEVICE int tile_column(int k) {
  return ((blockIdx.y * kVectors + k) * blockDim.x + threadIdx.x) * kVectorSize;
}

template <class Element, NormForm kNormForm, int kThreadVectors>
struct NormConfig {
  using T = Element;
  static constexpr int kVectors = kThreadVectors;
  static constexpr bool kResidual = kNormForm == NormForm::kResidual;
  static constexpr bool kModulated = kNormForm == NormForm::kModulated;
};

// Calls `run` with the NormConfig that serves these operands.
template <class Run, class... Operands>
Status with_norm_config(Run run, NormForm form, int vectors, const Operands&... operands) {
  const auto with_form = [&](auto type, auto count) {
    using T = decltype(type);
    constexpr int kVectors = decltype(count)::value;
    if constexpr (kIsUnaligned<T>) {
      // Only the plain form moves so few bytes for its instructions that it needs these.
      if (form == NormForm::kPlain && all_halves(operands...))
        return run(NormConfig<UnalignedHalves, NormForm::kPlain, kVectors>{});
    }
    if (form == NormForm::kPlain) return run(NormConfig<T, NormForm::kPlain, kVectors>{});
    if (form == NormForm::kResidual) return run(NormConfig<T, NormForm::kResidual, kVectors>{});
    return run(NormConfig<T, NormForm::kModulated, kVectors>{});
  };
  const auto with_vectors = [&](auto type) {
    if (vectors == kFewVectors) return with_form(type, std::integral_constant<int, kFewVectors>{});
    return with_form(type, std::integral_constant<int, kManyVectors>{});
  };
  return with_row_type(with_vectors, operands...);
}

}  // namespace flash_ext
