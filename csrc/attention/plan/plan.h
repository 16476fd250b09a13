// From a problem and a GPU to the kernel, its tiles, the order of its work and its scratch memory.
#pragma once

#include <array>
#include <string>

#include "attention/model/problem.h"
#include "attention/model/work_order.h"
#include "attention/model/workspace.h"
#include "attention/plan/tiles.h"
#include "common/device_info.h"
#include "common/status.h"

namespace flash_ext::attention {

// A family of kernels, by the architecture that it is written for.
enum class Family { kSm90 = 90 };

// One row of the kernel table.
struct KernelId {
  Family family;
  DType dtype;
  HeadDims dims;

  bool operator==(const KernelId& other) const {
    return family == other.family && dtype == other.dtype && dims == other.dims;
  }

  // As in the instance's file name: hdim192_128_bf16_sm90.
  std::string name() const;
};

struct LaunchPlan {
  Tiles tiles;
  WorkOrder order;
  int ctas;
};

struct BackwardLaunchPlan : LaunchPlan {
  Gradients gradients;
};

struct BackwardPlan {
  std::array<BackwardLaunchPlan, BackwardWorkspace::kMaxLaunches> launches;
  int launch_count;
  int splits;  // CTAs that share one key block's queries
  BackwardWorkspace workspace;
};

// The narrowest kernel that holds the problem, or why there is none.
Status choose_kernel(const Problem& problem, const DeviceInfo& device, KernelId& kernel);

// The problem must have no size of 0.
LaunchPlan plan_forward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel);
BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel);

// The parts of those plans, for any tiles.
LaunchPlan plan_query_blocks(const Problem& problem, const DeviceInfo& device, const Tiles& tiles);
LaunchPlan plan_key_blocks(const Problem& problem, const DeviceInfo& device, const Tiles& tiles, int splits);
int choose_splits(const Problem& problem, const DeviceInfo& device, const Tiles& tiles);

}  // namespace flash_ext::attention
