// All the launches of a pass, in order. Every family runs these sequences around its own main kernels.
#pragma once

#include "attention/registry.h"

namespace flash_ext::attention {

// Those that a plan does not use may be null.
struct Launchers {
  ForwardLauncher forward = nullptr;
  BackwardLauncher backward = nullptr;
  DecodeLauncher decode = nullptr;
  ShortLaunchers of_short = {};
  EightBitLauncher eight_bits = nullptr;
};

Status run_forward(ForwardParams params, const ForwardPlan& plan, const Launchers& launchers,
                   cudaStream_t stream);
Status run_backward(BackwardParams params, const BackwardPlan& plan, const Launchers& launchers,
                    cudaStream_t stream);

}  // namespace flash_ext::attention
