#pragma once

#include <cstdint>

#include "common/macros.h"

namespace flash_ext {

// Divides values under 2^31 with a multiplication and a shift.
class Divisor {
 public:
  struct Result {
    uint32_t quotient, remainder;
  };

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : divisor_(divisor) {
    while ((uint64_t{1} << shift_) < divisor) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1);
  }

  FLASH_EXT_HOST_DEVICE Result divide(uint32_t value) const {
    const auto high = static_cast<uint32_t>(uint64_t{value} * multiplier_ >> 32);
    const uint32_t quotient = (high + value) >> shift_;
    return {quotient, value - quotient * divisor_};
  }

  FLASH_EXT_HOST_DEVICE uint32_t value() const { return divisor_; }

 private:
  uint32_t divisor_ = 1, multiplier_ = 1, shift_ = 0;
};

}  // namespace flash_ext
