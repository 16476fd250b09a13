// The tile shapes of the mma.sync kernels, as pure functions of the family and the head dims.
#pragma once

#include "attention/plan/family.h"
#include "attention/plan/tiles.h"

namespace flash_ext::attention::mma {

// As on Hopper, a kernel holds a block of rows and streams tiles of columns past it.
struct Tiles {
  int warps;
  int warp_rows;  // with 32, each read of a streamed tile feeds two products
  int cols;
  int stages;                // buffers for each streamed operand: 1 or 2
  double held_in_registers;  // 0: neither operand; 1: Q or K; 2: dO or V as well; between: some channels
  int ctas_per_sm;           // that the registers must leave room for
  int slices = 1;            // of the channels, each with that many warps

  constexpr int rows() const { return warps * warp_rows; }
  constexpr int threads() const { return warps * 32; }

  // Of held operand 0 or 1.
  constexpr int channels_in_registers(int operand, int width) const {
    return static_cast<int>(width * clamped(held_in_registers - operand, 0.0, 1.0));
  }

  constexpr bool operator==(const Tiles& other) const {
    return warps == other.warps && warp_rows == other.warp_rows && cols == other.cols &&
           stages == other.stages && held_in_registers == other.held_in_registers &&
           ctas_per_sm == other.ctas_per_sm && slices == other.slices;
  }
};

// The plain kernels have no registers left for a dense mask, or for what forward's flexible kernel does. For
// wide heads they are not built.
constexpr Tier tier_of(const Problem& problem) {
  return problem.has_mask || problem.dims.is_wide() ? Tier::kGeneral : problem.tier;
}
inline constexpr Tier kFlexibleTier = Tier::kGeneral;

// Where sm_80 has the tiles of sm_86, the two share one compiled kernel.
constexpr Family kernel_owner(Family family, const Tiles& own, const Tiles& of_sm86) {
  return family == Family::kSm80 && own == of_sm86 ? Family::kSm86 : family;
}

constexpr Tiles turing_forward_tiles(HeadDims dims) {
  if (dims.qk == 64) return {4, 32, 64, 1, 0, 2};
  if (dims.qk <= 128) return {4, 16, 64, 1, 1, 2};
  if (dims.v == 128) return {8, 16, 64, 1, 1, 1};
  if (dims.qk == 192) return {8, 16, 32, 1, 1, 1};
  return {4, 16, 16, 1, 0, 1};
}

// In the general tier a warp takes 16 rows, which leaves registers for the options, and sm_80 shares the
// kernels of sm_86.
constexpr Tiles forward_tiles(Family family, HeadDims dims, Tier tier) {
  const bool plain = tier == Tier::kPlain, roomy = family == Family::kSm80 && plain;
  if (dims.is_wide()) return {4, 16, 32, 1, 1, 1, 2};
  if (!plain && dims.qk <= 128) return {4, 16, 64, 1, 1, 2};
  if (family == Family::kSm75) return turing_forward_tiles(dims);
  if (dims.qk == 64) return {4, 32, 128, 1, 0, 2};
  if (dims.qk == 96) return {4, 32, 64, roomy ? 2 : 1, 0, 2};
  if (dims.qk == 128) return roomy ? Tiles{4, 32, 64, 1, 0, 2} : Tiles{4, 32, 32, 1, 0, 2};
  if (dims.v == 128 && roomy) return {4, 32, 48, 1, 0, 2};
  if (dims.qk == 192) return {4, 16, 64, 1, 1, 2};
  return roomy ? Tiles{8, 16, 64, 2, 0.5, 1} : Tiles{8, 16, 32, 1, 0, 1};
}

// Past this width a thread has no room for its share of both dK and dV. Turing's loads need registers too.
constexpr bool makes_dk_and_dv_together(Family family, HeadDims dims) {
  return dims.qk + dims.v <= (family == Family::kSm75 ? 256 : 320);
}

// Whether there is a launch that makes all three gradients.
constexpr bool can_sum_dq(Family family, HeadDims dims, Tier tier) {
  return family != Family::kSm75 && tier == Tier::kPlain && !dims.is_wide();
}

// Such a launch has two teams of `warps` warps, one for dV and one for dK (mma/team_backward.cuh). At a width
// of 64 a warp has room for 32 keys of both, and teams gain nothing.
constexpr bool works_in_teams(HeadDims dims, Gradients gradients) {
  return gradients == Gradients::kAll && dims.qk > 64;
}

// dQ needs K in shared memory, so here the first held operand is V. What does not fit beside K is in
// registers.
constexpr Tiles team_tiles(Family family, HeadDims dims) {
  const int warp_rows = dims.qk <= 128 ? 32 : 16;
  if (family == Family::kSm80) return {4, warp_rows, 64, 2, dims.v == 256 ? 0.75 : 0, 1};
  return {4, warp_rows, 32, 2, dims.v == 256 ? 0.875 : dims.qk == 128 ? 0.5 : 0, 1};
}

constexpr Tiles turing_backward_tiles(HeadDims dims, Gradients gradients) {
  if (dims.qk == 64) return {4, 16, 64, 1, 2, 2};
  if (dims.qk == 96) return {4, 16, 32, 1, 2, 2};
  if (dims.qk == 128 && holds_queries(gradients)) return {4, 16, 32, 1, 2, 2};
  if (dims.qk <= 192) return {8, 16, 16, 1, 1, 1};
  return gradients == Gradients::kValue ? Tiles{4, 16, 16, 1, 0, 1} : Tiles{2, 16, 16, 1, 0, 1};
}

constexpr Tiles backward_tiles(Family family, HeadDims dims, Tier tier, Gradients gradients) {
  const bool plain = tier == Tier::kPlain, roomy = family == Family::kSm80 && plain;
  if (dims.is_wide())
    return gradients == Gradients::kValue ? forward_tiles(family, dims, tier) : Tiles{2, 16, 16, 1, 1, 2, 2};
  if (!plain && dims.qk <= 96) return {4, 16, 32, family == Family::kSm75 ? 1 : 2, 2, 2};
  if (family == Family::kSm75) return turing_backward_tiles(dims, gradients);
  if (gradients == Gradients::kValue) {
    return dims.qk == 256 && plain ? Tiles{4, 16, 32, 2, 1, 2} : forward_tiles(family, dims, tier);
  }
  if (works_in_teams(dims, gradients)) return team_tiles(family, dims);
  if (gradients == Gradients::kAll) return {4, 32, 32, 2, 0, 2};
  if (gradients == Gradients::kKeyAndValue) {
    if (dims.qk == 64) return {4, 32, 32, 2, 0, 2};
    if (dims.qk == 96) return {4, 16, 32, 2, 2, 2};
    if (dims.qk == 128) return roomy ? Tiles{4, 16, 64, 1, 0, 2} : Tiles{4, 16, 32, 2, 1, 2};
    return {4, 16, 32, 1, 0, 2};
  }
  if (dims.qk == 64) return {4, 32, 64, 2, 0, 2};
  if (dims.qk == 96) return roomy ? Tiles{4, 32, 32, 2, 0, 2} : Tiles{4, 16, 64, 2, 2, 2};
  if (dims.qk == 128) return roomy ? Tiles{4, 32, 32, 1, 0, 2} : Tiles{4, 16, 64, 1, 2, 2};
  if (dims.qk == 192) return roomy ? Tiles{4, 16, 64, 1, 1, 2} : Tiles{4, 16, 32, 1, 1, 2};
  if (!roomy) return {4, 16, 32, 1, 0, 2};
  return holds_queries(gradients) ? Tiles{8, 16, 32, 2, 1, 1} : Tiles{8, 16, 32, 1, 0, 1};
}

}  // namespace flash_ext::attention::mma
