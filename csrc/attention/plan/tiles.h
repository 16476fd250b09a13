// The tile shapes of each kernel, as pure functions of the head dims.
#pragma once

#include "attention/model/problem.h"

namespace flash_ext::attention {

// Which gradients one launch of the backward kernel makes. kDeltas makes none, only what they start from
// (tile/delta_sums.cuh). The last two are a pair (model/stored_scores.h).
enum class Gradients {
  kQuery,
  kKey,
  kValue,
  kKeyAndValue,
  kQueryAndKey,
  kAll,
  kDeltas,
  kQueryAndScores,
  kKeyAndValueFromScores
};

constexpr const char* name_of(Gradients gradients) {
  constexpr const char* kNames[] = {"dq",         "dk",     "dv", "dk, dv", "dq, dk",
                                    "dq, dk, dv", "deltas", "dq", "dk, dv"};
  return kNames[static_cast<int>(gradients)];
}

constexpr bool holds_queries(Gradients gradients) {
  return gradients == Gradients::kQuery || gradients == Gradients::kDeltas ||
         gradients == Gradients::kQueryAndScores;
}

constexpr bool makes_dv(Gradients gradients) {
  return gradients == Gradients::kValue || gradients == Gradients::kKeyAndValue ||
         gradients == Gradients::kAll;
}

// Such a launch holds keys, and adds each step's dQ to fp32 sums in global memory.
constexpr bool sums_dq(Gradients gradients) {
  return gradients == Gradients::kQueryAndKey || gradients == Gradients::kAll;
}

// Every kernel holds a block of rows and streams tiles of columns past it. Rows are queries, except in the
// launches that make dK or dV.
struct Tiles {
  int consumers;  // warpgroups, of 64 rows each
  int cols;
  int row_stages;           // buffers for the rows' own operands
  int qk_stages;            // for the streamed K, or Q
  int v_stages;             // for the streamed V, or dO; 0 where V is in K's
  bool rows_in_registers;   // forward's Q, or backward's V or dO, which spares shared memory's bandwidth
  int slices = 1;           // of the channels, each with a CTA of its own in a cluster
  bool eight_bits = false;  // Forward's operands are the codes of model/eight_bit_codes.h.

  constexpr int rows() const { return consumers * 64; }
  constexpr int ctas_per_sm() const { return consumers == 1 && slices == 1 ? 2 : 1; }
  // Of a tile's first column.
  constexpr int alignment() const { return eight_bits ? cols : TileSpan::kAlignment; }
  constexpr bool reads_values_in_keys() const { return v_stages == 0; }
};

// Forward's plain kernel is also built with a softcap, which then hides under the products as the
// exponentials do. Narrow heads lack the registers for that.
constexpr bool can_cap_in_plain_tier(HeadDims dims) { return dims.qk >= 128 && !dims.is_wide(); }

// The instances of width 64 also hold the kernels for heads that fit this. Both have blocks and tiles of the
// same size.
inline constexpr HeadDims kNarrowDims{32, 32};

// Up to a width of 128, the stages leave room for a buffer through which TMA writes the results.
constexpr Tiles forward_tiles(HeadDims dims, Tier tier) {
  if (dims.is_latent()) return {2, 64, 1, 3, 0, false, 2};
  if (dims.is_wide()) return {2, 64, 1, 2, 2, false, 2};
  if (dims.qk <= 64) return {3, 128, 3, 4, 4, false};
  if (dims.qk == 96) return {3, 96, 2, 3, 3, false};
  if (dims.qk == 128) return {2, 128, 1, 2, 3, tier == Tier::kPlain};
  if (dims.v == 128) return {2, 128, 1, 2, 2, false};
  if (dims.qk == 192) return {2, tier == Tier::kPlain ? 112 : 96, 1, 2, 2, false};
  return {2, tier == Tier::kPlain ? 80 : 64, 1, 2, 2, false};
}

// Where those have three consumers, the kernel is also built with two. It serves lengths that would leave
// higher blocks partly empty, and masks of blocks, which three consumers lack the registers to read.
constexpr bool has_low_blocks(HeadDims dims) { return dims.qk == 64 || dims.qk == 96; }
constexpr Tiles low_forward_tiles(HeadDims dims) {
  return dims.qk == 64 ? Tiles{2, 128, 3, 4, 4, false} : Tiles{2, 128, 2, 3, 3, false};
}

// Few rows on a latent cache wait for memory. With one consumer there is room for another tile in flight.
inline constexpr Tiles kThinLatentTiles{1, 64, 1, 4, 0, false, 2};

inline constexpr Tiles kEightBitTiles{2, 128, 2, 4, 0, false, 1, true};

// Under a mask of small blocks, neighbouring consumers want different tiles. So each gets a CTA to itself.
inline constexpr int kThinRows = 64;
constexpr bool has_thin_blocks(HeadDims dims, Tier tier) {
  return tier == Tier::kPlain && (dims.qk == 64 || dims.qk == 128);
}
constexpr Tiles thin_forward_tiles(HeadDims dims) {
  return dims.qk == 64 ? Tiles{1, kThinRows, 2, 4, 4, false} : Tiles{1, kThinRows, 1, 3, 3, true};
}
// At width 64, ptxas 13.0 would overwrite a dO in registers with dS.
constexpr Tiles thin_backward_tiles(HeadDims dims, Gradients gradients) {
  return dims.qk == 64 ? Tiles{1, kThinRows, 1, 4, 4, false}
                       : Tiles{1, kThinRows, 1, 2, 2, gradients == Gradients::kQuery};
}

// Past this width a thread has no room for its share of both dK and dV.
constexpr bool makes_dk_and_dv_together(HeadDims dims) { return dims.qk + dims.v <= 320; }

// Whether the launch that makes dK can make dQ too. 192/128 lacks the registers, and 256 the shared memory.
constexpr bool can_sum_dq(HeadDims dims, Tier tier) {
  return dims.qk <= 128 || (dims == HeadDims{192, 192} && tier == Tier::kPlain);
}

constexpr bool can_store_scores(HeadDims dims) { return dims.v >= kWidestSlice; }
// Each slice of dK and of dV is a work item of its own.
constexpr int results_from_scores(HeadDims dims) { return (dims.qk + dims.v) / kWidestSlice; }
inline constexpr Tiles kStoredTiles{2, 64, 2, 4, 0, false};

constexpr Tiles backward_tiles(HeadDims dims, Tier tier, Gradients gradients) {
  if (gradients == Gradients::kKeyAndValueFromScores) return kStoredTiles;
  const bool plain = tier == Tier::kPlain;
  if (dims.is_wide())
    return gradients == Gradients::kValue ? Tiles{2, 64, 1, 2, 2, false, 2} : Tiles{2, 48, 1, 2, 1, false, 2};
  if (gradients == Gradients::kAll) {
    if (dims == kNarrowDims && plain) return {2, 128, 2, 4, 4, false};
    if (dims.qk <= 64) return plain ? Tiles{2, 128, 2, 2, 2, false} : Tiles{2, 64, 2, 4, 4, false};
    return dims.qk == 96 ? Tiles{2, 64, 2, 3, 2, plain} : Tiles{2, 64, 1, 3, 2, false};
  }
  if (gradients == Gradients::kQueryAndKey) return {2, 64, 1, 2, 2, true};
  if (gradients == Gradients::kKeyAndValue) {
    if (dims.qk <= 64) return {2, plain ? 128 : 96, 2, 4, 4, false};
    if (dims.qk == 96) return {2, plain ? 96 : 64, 1, 4, 3, false};
    if (dims.qk == 128) return {2, 64, 1, 4, 3, false};
    return {2, plain ? 48 : 32, 1, 4, 4, false};
  }
  if (gradients == Gradients::kValue) {  // Its steps overlap, so one buffer of dO would stall them.
    return dims.qk == 192 ? Tiles{2, 64, 1, 4, 3, false} : Tiles{2, 64, 1, 2, 2, false};
  }
  if (dims.qk <= 64) return {3, plain ? 96 : 64, 2, 4, 4, false};
  if (dims.qk == 96) return {2, plain ? 128 : 96, 1, 3, 3, false};
  if (dims.qk == 128) return plain ? Tiles{2, 128, 1, 2, 2, false} : Tiles{2, 96, 1, 3, 2, false};
  if (dims.v == 128) return {2, 64, 1, 4, 3, false};
  if (dims.qk == 192) return {2, 64, 1, 3, 2, false};
  // V or dO serves one product of three, so one buffer of it does.
  return plain ? Tiles{2, 64, 1, 2, 1, false} : Tiles{2, 48, 1, 2, 2, false};
}

}  // namespace flash_ext::attention
