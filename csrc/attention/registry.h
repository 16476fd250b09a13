// The kernels in this build. Each instance adds itself when the library loads, so a build for a subset of
// the table just links fewer files.
#pragma once

#include <cuda_runtime_api.h>

#include "attention/plan/plan.h"

namespace flash_ext::attention {

using ForwardLauncher = Status (*)(const ForwardParams&, const LaunchPlan&, cudaStream_t);
using BackwardLauncher = Status (*)(const BackwardParams&, const BackwardPlan&, cudaStream_t);

struct Registration {
  Registration(const KernelId& kernel, ForwardLauncher launcher);
  Registration(const KernelId& kernel, BackwardLauncher launcher);
};

// The error for a kernel that was not built gives the command that builds it.
Status find_launcher(const KernelId& kernel, ForwardLauncher& launcher);
Status find_launcher(const KernelId& kernel, BackwardLauncher& launcher);

}  // namespace flash_ext::attention
