// From a problem and a GPU to the kernel, its tiles, the order of its work and its scratch memory.
#pragma once

#include <array>
#include <string>

#include "attention/model/schedule.h"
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
  int rows;
  int cols;
  bool persistent;  // a CTA takes one block after another

  BlockShape(const Tiles& tiles) : rows(tiles.rows()), cols(tiles.cols), persistent(true) {}
  BlockShape(const mma::Tiles& tiles) : rows(tiles.rows()), cols(tiles.cols), persistent(false) {}
  explicit BlockShape(int height) : rows(height), cols(height), persistent(false) {}
};

struct LaunchPlan {
  Schedule schedule;  // but for its pointers
  int ctas;
  Part has_work, ticket_counter, places, ranges, hulls, mask, mask_bits;

  Schedule schedule_in(char* workspace) const;
};

struct ForwardPlan {
  LaunchPlan launch;
  Workspace workspace;
};

struct BackwardLaunchPlan : LaunchPlan {
  Gradients gradients;
};

struct BackwardPlan {
  static constexpr int kMaxLaunches = 3;

  std::array<BackwardLaunchPlan, kMaxLaunches> launches;
  int launch_count;
  BackwardLaunchPlan deltas;  // before those; it has no CTA if no delta is ever corrected
  LaunchPlan passes;
  int splits;          // CTAs that share one key block's queries
  bool sums_in_fours;  // a lane's four sums of dQ are adjacent, as Hopper adds them, and not 32 apart
  BackwardParts parts;
  Workspace workspace;
};

// The narrowest kernel that holds the problem, or why there is none. The GPU decides the family, unless
// FLASH_EXT_FORCE_ARCH names another that it can run.
Status choose_kernel(const Problem& problem, const DeviceInfo& device, KernelId& kernel);

// The problem must have queries.
ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel);
BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device, const KernelId& kernel);

// The same for any tiles and launches, but with no launch for deltas.
struct BackwardLaunch {
  Gradients gradients;
  BlockShape shape;
};

ForwardPlan plan_forward(const Problem& problem, const DeviceInfo& device, BlockShape shape);
BackwardPlan plan_backward(const Problem& problem, const DeviceInfo& device,
                           std::initializer_list<BackwardLaunch> launches);

}  // namespace flash_ext::attention
