// All the launches of a pass, in order. Every family runs these sequences around its own main kernels.
#pragma once

#include "attention/registry.h"

namespace flash_ext::attention {

// Those that the plan does not use may be null.
struct ForwardLaunchers {
  ForwardLauncher tiles = nullptr;
  DecodeLauncher decode = nullptr;
};

Status run_forward(ForwardParams params, const ForwardPlan& plan, ForwardLaunchers launchers,
                   cudaStream_t stream);

Status run_backward(const BackwardParams& params, const BackwardPlan& plan, BackwardLauncher launch_main,
                    cudaStream_t stream);

}  // namespace flash_ext::attention
