// The roles in a CTA: the first warpgroup produces, and the others consume.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "attention/model/schedule.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/pipeline.cuh"
#include "attention/sm90/wgmma.cuh"
#include "common/launch.cuh"

namespace flash_ext::attention::sm90 {

inline constexpr int kSharedMemoryLimit = 227 * 1024;

// The first of this warp's 16 rows within its warpgroup's 64.
FLASH_EXT_DEVICE int row_of_warp() { return threadIdx.x % kWarpgroupThreads / 32 * 16; }

FLASH_EXT_DEVICE Range rows_of(const Block& block, int consumer) {
  const int first = block.first_row + consumer * kWarpgroupRows;
  return {first, first + kWarpgroupRows};
}

// Consumers count positions, and read where a tile lies only if they may have to mask it. With a dense mask,
// a tile's column may be later than its position.
FLASH_EXT_DEVICE Range seen_positions(const Block& block, Range rows) {
  const Range seen = block.seen_by_any(rows);
  return block.gaps.data == nullptr || seen.empty() ? seen : Range{0, seen.end};
}

// One thread runs the Producer, which gets more registers if it is busy. The other warps of its warpgroup run
// the Helpers, if there are any.
template <int kConsumers, class Producer, class Consumer, bool kBusyProducer = false, class Helpers = void>
struct Roles {
  static_assert(kConsumers == 2 || kConsumers == 3);
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : kBusyProducer ? 40 : 24;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : kBusyProducer ? 232 : 240;

  // The body of a kernel: sets up the barriers, then gives each warpgroup its role and its registers.
  template <class Shared, class Args>
  static FLASH_EXT_DEVICE void run(const Args& args) {
    static_assert(sizeof(Shared) <= kSharedMemoryLimit);
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);

    if (threadIdx.x == 0) {
      shared.init_barriers();
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();  // Nobody touches a barrier before it is set up.
    if (args.schedule.overlaps_previous) {
      __threadfence();  // The launch before did the waiting. This drops what L1 may hold from earlier.
    } else {
      wait_for_earlier_kernels();
    }
    let_next_kernel_start();  // Only now, since the next launch may rely on that wait.

    if (uniform(threadIdx.x / kWarpgroupThreads) == 0) {
      cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      const int warp = uniform(threadIdx.x / 32);
      if constexpr (!std::is_void_v<Helpers>) {
        if (warp > 0) return Helpers{args, shared}.run(warp);
      }
      if (warp == 0 && cute::elect_one_sync()) {
        Producer{args, shared}.run();
        wait_for_earlier_kernels();  // Whoever waits for this launch counts on the one before being over too.
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      Consumer{args, shared, uniform(threadIdx.x / kWarpgroupThreads - 1)}.run();
    }
  }
};

// The blocks that a CTA is working on. Every role reads them here, which saves it the registers. No barrier
// guards them: a consumer is done with one before it hands back the rows of the second after it, and the
// producer is never more than row_stages + 1 blocks past the rows last handed back.
template <int kRowStages>
struct BlockRing {
  static constexpr int kSlots = kRowStages + 3;

  Block blocks[kSlots];
  int index, slot;  // of the producer's work item

  FLASH_EXT_DEVICE Block& operator[](int slot) { return blocks[slot]; }
};

// Calls visit(block, its slot in the ring), which returns whether it gave the block to the consumers. A CTA's
// first item is its own index. Later ones come by a fixed stride, or from a counter that starts at 0.
template <class Config, bool kFlexible = false, class Ring, class Visit>
FLASH_EXT_DEVICE void for_each_block(const Schedule& schedule, Ring& ring, Visit visit) {
  constexpr Tiles kTiles = Config::kTiles;
  auto& [blocks, index, slot] = ring;
  for (slot = 0, index = blockIdx.x; index < schedule.order.size();
       index = gridDim.x + (schedule.order.draws_tickets ? atomicAdd(schedule.ticket_counter, 1) : index)) {
    Block& block = blocks[slot];
    schedule.find<kTiles.rows(), kTiles.cols, kFlexible>(index, block);
    if (block.sequence == Block::kPastTheEnd) return;
    if (!block.exists() || !visit(block, slot)) continue;
    slot = slot + 1 == Ring::kSlots ? 0 : slot + 1;
  }
}

}  // namespace flash_ext::attention::sm90
