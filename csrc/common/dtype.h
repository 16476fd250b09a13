// Element types as run-time values.
#pragma once

namespace flash_ext {

enum class DType { kFloat16, kBFloat16, kFloat32 };

constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// The spelling that build settings and file names use.
constexpr const char* name_of(DType dtype) {
  return dtype == DType::kFloat16 ? "fp16" : dtype == DType::kBFloat16 ? "bf16" : "fp32";
}

}  // namespace flash_ext
