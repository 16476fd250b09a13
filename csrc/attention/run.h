// All the launches of a pass, in order. Every family runs these sequences around its own main kernels.
#pragma once

#include "attention/registry.h"

namespace flash_ext::attention {

Status run_forward(const ForwardParams& params, const ForwardPlan& plan, ForwardLauncher launch_main,
                   cudaStream_t stream);

Status run_backward(const BackwardParams& params, const BackwardPlan& plan, BackwardLauncher launch_main,
                    cudaStream_t stream);

Status run_decode(const DecodeParams& params, const DecodePlan& plan, DecodeLauncher launch_main,
                  cudaStream_t stream);

}  // namespace flash_ext::attention
