// Integer helpers for host and device.
#pragma once

#include "common/macros.h"

namespace flash_ext {

// For non-negative `value` and positive `divisor`.
template <class T>
FLASH_EXT_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FLASH_EXT_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
FLASH_EXT_HOST_DEVICE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FLASH_EXT_HOST_DEVICE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FLASH_EXT_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return min_of(max_of(value, low), high);
}

}  // namespace flash_ext
