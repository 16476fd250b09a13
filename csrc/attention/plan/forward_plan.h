// Which kernels make the output: the tile kernel, the decoding kernel, or each for the sequences that suit
// it.
#pragma once

#include "attention/plan/bias_plan.h"
#include "attention/plan/decode_plan.h"
#include "attention/plan/eight_bit_plan.h"
#include "attention/plan/short_plan.h"

namespace flash_ext::attention {

struct ForwardPlan {
  LaunchPlan launch;  // of the tile kernel; it has no CTA if everything is decoded
  SplitRule rule;
  MergePlan merge;
  DecodePlan decode;
  ShortPlan short_launch;  // If it takes all sequences, it replaces all those.
  BiasTablePlan bias_table;
  EightBitPlan eight_bits;
  Part verdicts;  // for a cache, on each sequence's pages
  Workspace workspace;
};

// The problem must have queries.
ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel);

// The same for any tiles, but with no decoding, pairs or splits.
ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, BlockShape shape);

}  // namespace flash_ext::attention
