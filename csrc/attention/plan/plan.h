// What the plans of both passes are made of: the kernel, its tiles, the order of a launch's work and its
// tables.
#pragma once

#include <string>

#include "attention/model/schedule.h"
#include "attention/model/workspace.h"
#include "attention/plan/family.h"
#include "attention/plan/mma_tiles.h"
#include "attention/plan/tiles.h"
#include "common/device_info.h"
#include "common/status.h"

namespace flash_ext::attention {

// One row of the kernel table, in one family and type.
struct KernelId {
  Family family;
  DType dtype;
  HeadDims dims;

  bool operator==(const KernelId& other) const {
    return family == other.family && dtype == other.dtype && dims == other.dims;
  }

  // Whether the table has it, built or not.
  bool has(Pass pass) const;

  // As in the instance's file name: hdim192_128_bf16_sm90. The sm86 kernels are in the sm80 files.
  std::string name() const;
};

// What planning needs of a kernel's tiles, in any family.
struct BlockShape {
  int rows;
  int cols;
  int ctas_per_sm;
  FamilyTraits traits;

  BlockShape(const Tiles& tiles)
      : rows(tiles.rows()), cols(tiles.cols), ctas_per_sm(tiles.ctas_per_sm()), traits(kWgmmaTraits) {}
  BlockShape(const mma::Tiles& tiles)
      : rows(tiles.rows()), cols(tiles.cols), ctas_per_sm(tiles.ctas_per_sm), traits(kMmaTraits) {}
  explicit BlockShape(int height) : rows(height), cols(height), ctas_per_sm(1), traits(kMmaTraits) {}
};

// How a launch cuts the problem into work items.
struct Cut {
  bool rows_are_queries;
  int pair_shift = 0;
  int splits = 1;  // of every block
  int slots = 0;   // in a table of blocks that the device fills, at most; 0 if the host knows the blocks
  bool overlaps_previous = false;
  const Chunk* chunk = nullptr;  // if it takes only that of a dense problem
};

struct LaunchPlan {
  Schedule schedule;  // but for its pointers
  int ctas;
  Part has_work, ticket_counter, places, ranges, hulls, mask, mask_bits;

  Schedule schedule_in(char* workspace) const;
};

// The GPU decides, unless FLASH_EXT_FORCE_ARCH names another family that it can run.
Status choose_family(const DeviceInfo& device, Family& chosen);

// That family's narrowest kernel that holds the problem, or why there is none.
Status choose_kernel(const Problem& problem, const DeviceInfo& device, KernelId& kernel);

// The GPU as the kernel's launches are planned for it. Hopper's pairs of CTAs for a wide head count as one.
DeviceInfo as_seen_by(const KernelId& kernel, DeviceInfo device);

bool takes_thin_blocks(const Problem& problem, const KernelId& kernel);

// An upper bound for packed sequences, if those that have blocks have at least `least_rows` each.
int most_packed_blocks(const Problem& problem, int rows, int block_rows, int least_rows = 1);

// In the last section of a dense launch's order.
int items_to_balance(const Problem& problem, const DeviceInfo& device, BlockShape shape,
                     bool rows_are_queries);

// The problem must have queries.
LaunchPlan plan_launch(const Problem& problem, const DeviceInfo& device, BlockShape shape, Cut cut,
                       Workspace& workspace);

}  // namespace flash_ext::attention
