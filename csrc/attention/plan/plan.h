// From a problem and a GPU to the kernel, its tiles, the order of its work and its scratch memory.
#pragma once

#include <array>
#include <string>

#include "attention/model/problem.h"
#include "attention/model/work_order.h"
#include "attention/model/workspace.h"
#include "attention/plan/family.h"
#include "attention/plan/mma_tiles.h"
#include "attention/plan/tiles.h"
#include "common/device_info.h"
#include "common/status.h"

namespace flash_ext::attention {

// One row of the kernel table.
struct KernelId {
  Family family;
  DType dtype;
  HeadDims dims;

  bool operator==(const KernelId& other) const {
    return family == other.family && dtype == other.dtype && dims == other.dims;
  }

  // As in the instance's file name: hdim192_128_bf16_sm90. The sm86 kernels are in the sm80 files.
  std::string name() const;
};

// What planning needs of a kernel's tiles, in any family.
struct BlockShape {
  int rows = 0;
  int cols = 0;
  bool persistent = false;  // a CTA takes one block after another

  BlockShape() = default;
  BlockShape(const Tiles& tiles) : rows(tiles.rows()), cols(tiles.cols), persistent(true) {}
  BlockShape(const mma::Tiles& tiles) : rows(tiles.rows()), cols(tiles.cols) {}
};

struct LaunchPlan {
  BlockShape shape;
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

// The narrowest kernel that holds the problem, or why there is none. The GPU decides the family, unless
// FLASH_EXT_FORCE_ARCH names another that it can run.
Status choose_kernel(const Problem& problem, const DeviceInfo& device, KernelId& kernel);

// The problem must have no size of 0.
LaunchPlan plan_forward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel);
BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel);

// The parts of those plans, for any tiles.
LaunchPlan plan_query_blocks(const Problem& problem, const DeviceInfo& device, BlockShape shape);
LaunchPlan plan_key_blocks(const Problem& problem, const DeviceInfo& device, BlockShape shape, int splits);
int choose_splits(const Problem& problem, const DeviceInfo& device, BlockShape shape);

}  // namespace flash_ext::attention
