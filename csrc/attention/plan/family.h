// The families of kernels, each named by the architecture that it is written for.
#pragma once

namespace flash_ext::attention {

// kSm86 is sm_80 code with tiles for the 99 KB of shared memory that sm_86, sm_89 and sm_120 give a block.
enum class Family { kSm75 = 75, kSm80 = 80, kSm86 = 86, kSm90 = 90 };

// What the planner has to know of how a family's kernels work.
struct FamilyTraits {
  bool persistent;         // a CTA takes one block after another
  bool overlaps_launches;  // backward's launches take each SM as it comes free
  bool adds_dq_in_fours;   // a lane's four sums of dQ are adjacent, and not 32 apart
  bool stores_lone_dq;     // A block that has all of a sequence's keys needs no such sums.
  float product_time;      // beside Hopper's, for the same bandwidth of memory
  float flexible_speed;    // of forward's flexible kernel, where the other one would do too
  // With few rows too. Then a mixed batch is better left to the tile kernel alone, in which the sequences
  // that wait for memory run beside those that compute.
  bool tiles_keep_up_with_memory;
};

inline constexpr FamilyTraits kWgmmaTraits{true, true, true, true, 1.f, 0.95f, true},
    kMmaTraits{false, false, false, false, 2.1f, 0.75f, false};

constexpr FamilyTraits traits_of(Family family) {
  return family == Family::kSm90 ? kWgmmaTraits : kMmaTraits;
}

// The entry of FLASH_EXT_ARCHS that builds it.
constexpr int arch_of(Family family) { return family == Family::kSm86 ? 80 : static_cast<int>(family); }

// Bytes for one block.
constexpr int shared_memory_limit(Family family) {
  if (family == Family::kSm75) return 64 * 1024;
  if (family == Family::kSm86) return 99 * 1024;
  return family == Family::kSm80 ? 163 * 1024 : 227 * 1024;
}

}  // namespace flash_ext::attention
