// The tiles of the decoding kernel, and how a call is divided among its CTAs.
#pragma once

#include "attention/model/splits.h"
#include "attention/plan/plan.h"

namespace flash_ext::attention {

struct DecodeTiles {
  // Of an ordinary CTA. A wide one has an SM to itself, and the warps of several.
  static constexpr int kWarps = 4;

  int queries;      // rows of a CTA, counted over all heads of a group
  int keys;         // of a warp's step
  int ctas_per_sm;  // that registers and shared memory leave room for

  constexpr int most_warps() const { return kWarps * ctas_per_sm; }
};

// A warp keeps a whole step in registers, so narrow rows make for long steps.
constexpr DecodeTiles decode_tiles(Family family, HeadDims dims, bool all_int4, bool many_rows) {
  const int queries = many_rows && dims.v <= 128 ? 16 : 8;
  const int ctas_per_sm = dims.qk > 128 || queries > 8 ? 2 : 3;
  return {queries, dims.qk <= (all_int4 ? 128 : 64) ? 32 : 16, ctas_per_sm - (family == Family::kSm75)};
}

struct DecodePlan {
  static constexpr int kMostSplits = 256;

  Splits splits;  // but for its pointers
  DecodeTiles tiles;
  int ctas;
  int warps;
  int records;      // of sequences that may have several parts
  int merge_teams;  // that share a row's parts; 0 when there is no merge
  Part parts, stats, values;
  Workspace workspace;

  Splits splits_in(char* memory) const;
};

// Whether dense attention should decode, if it needs no gradient and has no mask, bias or dropout.
bool suits_decoding(const Problem& problem, const KernelId& kernel);

// The problem must have queries, fewer than 2^30 over all heads and splits. With `num_splits` of 0, the
// workers share the whole batch.
DecodePlan plan_decode(const Problem& problem, const DeviceInfo& device, const KernelId& kernel,
                       bool all_int4, int num_splits);

}  // namespace flash_ext::attention
