// The roles in a CTA: one thread produces, and warpgroups consume, taking turns at the tensor cores.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "attention/model/schedule.h"
#include "attention/plan/tiles.h"
#include "attention/sm90/pipeline.cuh"
#include "attention/sm90/tile_lookahead.cuh"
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

// Warpgroup 0 produces, and the others consume.
template <int kConsumers, class Producer, class Consumer>
struct Roles {
  static_assert(kConsumers == 2 || kConsumers == 3);
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;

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
    let_next_kernel_start();

    if (uniform(threadIdx.x / kWarpgroupThreads) == 0) {
      cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      if (uniform(threadIdx.x / 32) == 0 && cute::elect_one_sync()) {
        // Consumers touch global memory only after the producer's first hand-over, so its wait covers them.
        wait_for_earlier_kernels();
        Producer{args, shared}.run();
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
using BlockRing = Block[8];

// Calls visit(block, its slot in the ring). A CTA's first item is its own index. Later ones come by a fixed
// stride, or from a counter that starts at 0.
template <class Config, class Visit>
FLASH_EXT_DEVICE void for_each_block(const Schedule& schedule, BlockRing& ring, Visit visit) {
  constexpr Tiles kTiles = Config::kTiles;
  constexpr int kSlots = std::extent_v<BlockRing>;
  static_assert(kTiles.row_stages + 3 <= kSlots);
  int slot = 0;
  for (int index = blockIdx.x; index < schedule.order.size();
       index = gridDim.x + (schedule.order.draws_tickets ? atomicAdd(schedule.ticket_counter, 1) : index)) {
    Block& block = ring[slot];
    schedule.find<Config::kTier, kTiles.rows(), kTiles.cols>(index, block);
    if (block.sequence == Block::kPastTheEnd) return;
    if (!block.exists()) continue;
    visit(block, slot);
    slot = (slot + 1) % kSlots;
  }
}

// Consumers start their products one after another, so that one's exponentials run under the next one's
// products. Consumer i waits on named barrier i + 1 for the consumer before it to pass the turn.
template <int kConsumers>
class Turns {
 public:
  FLASH_EXT_DEVICE explicit Turns(int consumer)
      : own_(consumer + 1), next_(consumer + 1 == kConsumers ? 1 : consumer + 2) {
    if (consumer + 1 == kConsumers) pass();
  }

  FLASH_EXT_DEVICE void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(kThreads) : "memory");
  }
  FLASH_EXT_DEVICE void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(kThreads) : "memory");
  }

 private:
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  int own_;
  int next_;
};

}  // namespace flash_ext::attention::sm90
