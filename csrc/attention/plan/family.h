// The families of kernels, each named by the architecture that it is written for.
#pragma once

namespace flash_ext::attention {

// kSm86 is sm_80 code with tiles for the 99 KB of shared memory that sm_86, sm_89 and sm_120 give a block.
enum class Family { kSm75 = 75, kSm80 = 80, kSm86 = 86, kSm90 = 90 };

// The entry of FLASH_EXT_ARCHS that builds it.
constexpr int arch_of(Family family) { return family == Family::kSm86 ? 80 : static_cast<int>(family); }

// Bytes for one block.
constexpr int shared_memory_limit(Family family) {
  if (family == Family::kSm75) return 64 * 1024;
  if (family == Family::kSm86) return 99 * 1024;
  return family == Family::kSm80 ? 163 * 1024 : 227 * 1024;
}

}  // namespace flash_ext::attention
