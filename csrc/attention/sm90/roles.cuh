// The roles in a CTA: the first warpgroup produces, and the others consume.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "attention/sm90/block_finder.cuh"
#include "common/launch.cuh"
#include "hopper/wgmma.cuh"

namespace flash_ext::attention::sm90 {

// For one CTA. Each leaves 1 KB of the SM's to the system.
constexpr int shared_memory_for(Tiles tiles) { return (228 / tiles.ctas_per_sm() - 1) * 1024; }

// The first of this warp's 16 rows within its warpgroup's 64.
FLASH_EXT_DEVICE int row_of_warp() { return threadIdx.x % kWarpgroupThreads / 32 * 16; }

// Among the warps of all consumers. A wait on a barrier of its own would else count as divergent.
FLASH_EXT_DEVICE int consumer_warp() { return uniform(threadIdx.x / 32 - 4); }

FLASH_EXT_DEVICE Range rows_of(const Block& block, int consumer) {
  const int first = block.first_row + consumer * kWarpgroupRows;
  return {first, first + kWarpgroupRows};
}

// Consumers count positions, and read where a tile lies only if they may have to mask it. With a mask,
// a tile's column may be later than its position.
FLASH_EXT_DEVICE Range seen_positions(const Block& block, Range rows) {
  const Range seen = block.seen_by_any(rows);
  return block.gaps.data == nullptr || seen.empty() ? seen : Range{0, seen.end};
}

// One thread runs the Producer, which gets more registers if it is busy, and one of its warpgroup's last warp
// finds the blocks for it. The two warps between run the Helpers, if there are any.
template <int kConsumers, class Producer, class Consumer, bool kBusyProducer = false, class Helpers = void>
struct Roles {
  static_assert(kConsumers >= 1 && kConsumers <= 3);
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : kBusyProducer ? 40 : 24;
  static constexpr int kConsumerRegisters = kConsumers == 3   ? 160
                                            : kConsumers == 1 ? 256 - kProducerRegisters
                                            : kBusyProducer   ? 232
                                                              : 240;

  template <class Shared>
  static LaunchShape shape(int ctas) {
    return {dim3(ctas, Shared::kTiles.slices), kThreads, sizeof(Shared), Shared::kTiles.slices > 1};
  }

  // The body of a kernel: sets up the barriers, then gives each warpgroup its role and its registers.
  template <class Shared, class Args>
  static FLASH_EXT_DEVICE void run(const Args& args) {
    static_assert(sizeof(Shared) <= shared_memory_for(Shared::kTiles));
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);

    if (threadIdx.x == 0) {
      shared.init_barriers();
      shared.blocks.init_barriers();
      cutlass::arch::fence_barrier_init();
    }
    // Nobody touches a barrier before it is set up.
    Shared::kTiles.slices > 1 ? cute::cluster_sync() : __syncthreads();
    if (args.schedule.overlaps_previous) {
      __threadfence();  // The launch before did the waiting. This drops what L1 may hold from earlier.
    } else {
      wait_for_earlier_kernels();
    }
    let_next_kernel_start();  // Only now, since the next launch may rely on that wait.

    constexpr bool kMovesRegisters =
        kConsumers * Shared::kTiles.ctas_per_sm() > 1;  // Else all have the most.
    if (uniform(threadIdx.x / kWarpgroupThreads) == 0) {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
      const int warp = uniform(threadIdx.x / 32);
      if (warp == 3) {
        if (cute::elect_one_sync()) Producer::find_blocks(args, shared);
        return;
      }
      if constexpr (!std::is_void_v<Helpers>) {
        if (warp > 0) return Helpers{args, shared}.run(warp);
      }
      if (warp == 0 && cute::elect_one_sync()) {
        Producer{args, shared}.run();
        wait_for_earlier_kernels();  // Whoever waits for this launch counts on the one before being over too.
      }
    } else {
      if constexpr (kMovesRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      Consumer{args, shared, uniform(threadIdx.x / kWarpgroupThreads - 1)}.run();
    }
  }
};

}  // namespace flash_ext::attention::sm90
