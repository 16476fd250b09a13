// Philox4x32 with seven rounds (Salmon et al., 2011): 16 random bytes for each value of a counter.
#pragma once

#include <cstdint>

#include "common/macros.h"

namespace flash_ext {

struct PhiloxWords {
  uint32_t words[4];
};

FLASH_EXT_HOST_DEVICE PhiloxWords philox(PhiloxWords counter, uint64_t seed) {
  constexpr int kRounds = 7;
  auto& [a, b, c, d] = counter.words;
  auto low_key = static_cast<uint32_t>(seed), high_key = static_cast<uint32_t>(seed >> 32);
  for (int round = 0; round < kRounds; ++round, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
    const uint64_t first = uint64_t{a} * 0xD2511F53u, second = uint64_t{c} * 0xCD9E8D57u;
    a = static_cast<uint32_t>(second >> 32) ^ b ^ low_key;
    b = static_cast<uint32_t>(second);
    c = static_cast<uint32_t>(first >> 32) ^ d ^ high_key;
    d = static_cast<uint32_t>(first);
  }
  return counter;
}

}  // namespace flash_ext
