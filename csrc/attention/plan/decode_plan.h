// The tiles of the decoding kernel, and how a call is divided among its CTAs.
#pragma once

#include "attention/model/segments.h"
#include "attention/plan/merge_plan.h"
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
constexpr DecodeTiles decode_tiles(Family family, HeadDims dims, bool int4, bool many_rows) {
  if (dims.is_wide()) return {8, 16, family == Family::kSm90 ? 2 : 1};
  const int queries = many_rows && dims.v <= 128 ? 16 : 8;
  const int ctas_per_sm = dims.qk > 128 || queries > 8 ? 2 : 3;
  return {queries, dims.qk <= (int4 ? 128 : 64) ? 32 : 16, ctas_per_sm - (family == Family::kSm75)};
}

struct DecodePlan {
  int ctas;  // 0 when nothing is decoded
  int warps;
  DecodeTiles tiles;
  Workers workers;
  DecodeList list;  // but for its pointer
  Part entries;
  MergePlan merge;

  DecodeList list_in(char* workspace) const {
    return {entries.in<BlockPlace>(workspace), list.size, list.run_queries, list.takes_all};
  }
};

// Whether some sequences of the problem may be better left to the decoding kernel.
bool suits_decoding(const Problem& problem, const KernelId& kernel);

// The problem must have queries, fewer than 2^30 over all heads and splits.
DecodePlan plan_decode(const Problem& problem, const DeviceInfo& device, const KernelId& kernel,
                       Workspace& workspace);

}  // namespace flash_ext::attention
