// Whether forward runs in 8 bits, and the workspace for its codes.
#pragma once

#include "attention/model/eight_bit_codes.h"
#include "attention/plan/plan.h"

namespace flash_ext::attention {

inline constexpr HeadDims kEightBitDims{kCodeChannels, kCodeChannels};

// One kernel serves all the head dims that it holds.
inline KernelId eight_bit_kernel(const KernelId& usual) { return {usual.family, usual.dtype, kEightBitDims}; }

// Whether the call allows 8 bits and there is a kernel for it, and whether that would beat the usual one.
bool can_take_eight_bits(const Problem& problem, const KernelId& usual);
bool do_eight_bits_pay(const Problem& problem, const DeviceInfo& device, const KernelId& usual,
                       BlockShape usual_shape);

struct EightBitPlan {
  LaunchPlan key_blocks;  // for the pass that makes the codes; its queries go by the main launch's blocks
  Part queries, keys, statistics;

  static EightBitPlan of(const Problem& problem, const DeviceInfo& device, Workspace& workspace);

  bool exists() const { return statistics.bytes > 0; }
  EightBitCodes codes_in(const Problem& problem, char* workspace) const;
};

}  // namespace flash_ext::attention
