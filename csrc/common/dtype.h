// Element types as run-time values.
#pragma once

#include <type_traits>

namespace flash_ext {

enum class DType { kFloat16, kBFloat16, kFloat32 };

constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// The spelling that build settings and file names use.
constexpr const char* name_of(DType dtype) {
  return dtype == DType::kFloat16 ? "fp16" : dtype == DType::kBFloat16 ? "bf16" : "fp32";
}

// Calls `run` with a 16-bit type as a compile-time constant.
template <class Run>
auto with_half_type(DType dtype, Run run) {
  if (dtype == DType::kFloat16) return run(std::integral_constant<DType, DType::kFloat16>{});
  return run(std::integral_constant<DType, DType::kBFloat16>{});
}

}  // namespace flash_ext
