// A ring of buffers in shared memory that one producer thread fills and consumer warps drain.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cstdio>

#include "common/macros.h"

namespace flash_ext {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// CUTLASS's barrier operations do not tell the compiler that ordinary accesses must stay on their side.
FLASH_EXT_DEVICE void keep_accesses_in_place() { asm volatile("" ::: "memory"); }

// A read of shared memory can wait for hundreds of cycles behind the products, and an arrival on a barrier
// overtakes it. So before a buffer is handed on, either the values read must have been used, or this is
// called. It also lets TMA and the products see what this thread wrote.
FLASH_EXT_DEVICE void finish_shared_accesses() {
  keep_accesses_in_place();
  cutlass::arch::fence_view_async_shared();
  keep_accesses_in_place();
}

// With -DFLASH_EXT_DEBUG_WAITS a wait that would hang names its barrier and traps.
FLASH_EXT_DEVICE void wait_on(const Barrier& barrier, uint32_t parity) {
#ifdef FLASH_EXT_DEBUG_WAITS
  constexpr long long kPatienceClocks = 4'000'000'000;
  const long long start = clock64();
  while (!barrier.try_wait(parity)) {
    if (clock64() - start < kPatienceClocks) continue;
    printf("flash_ext: CTA %d thread %d is stuck on the barrier at shared address %u, parity %u\n",
           blockIdx.x, threadIdx.x, cute::cast_smem_ptr_to_uint(&barrier), parity);
    __trap();
  }
#else
  barrier.wait(parity);
#endif
  keep_accesses_in_place();
}

// One lane arrives on a barrier for its whole warp. racecheck takes that to order this lane's accesses alone,
// so -DFLASH_EXT_EVERY_LANE_ARRIVES has all of them arrive, which is slower.
#ifdef FLASH_EXT_EVERY_LANE_ARRIVES
inline constexpr int kArrivalsPerWarp = 32;
#else
inline constexpr int kArrivalsPerWarp = 1;
#endif

FLASH_EXT_DEVICE void arrive_as_warp(const Barrier& barrier) {
  __syncwarp();
  if (kArrivalsPerWarp > 1 || cute::elect_one_sync()) barrier.arrive();
}

template <int kStages>
struct RingBarriers {
  Barrier full[kStages];   // consumers wait here for the producer's bytes to land
  Barrier empty[kStages];  // the producer waits here for every consumer warp to finish reading

  // Without writing warps, the producer fills the ring.
  FLASH_EXT_DEVICE void init(int reading_warps, int writing_warps = 0) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(writing_warps > 0 ? writing_warps * kArrivalsPerWarp : 1);
      empty[stage].init(reading_warps * kArrivalsPerWarp);
    }
  }
};

// A thread's place in a ring. The parity flips with each lap.
template <int kStages>
struct RingPosition {
  int stage = 0;
  uint32_t parity = 0;

  FLASH_EXT_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

template <int kStages>
struct RingWriter : RingPosition<kStages> {
  // Waits until the stage is free, which it is throughout the first lap.
  FLASH_EXT_DEVICE void acquire(RingBarriers<kStages>& ring) const {
    wait_on(ring.empty[this->stage], this->parity ^ 1);
  }

  // Publishes what this thread wrote to the stage. It is full once `bytes` have landed on the result.
  FLASH_EXT_DEVICE Barrier& expect(RingBarriers<kStages>& ring, int bytes) const {
    keep_accesses_in_place();
    ring.full[this->stage].arrive_and_expect_tx(bytes);
    return ring.full[this->stage];
  }

  // For a ring that warps fill with plain stores: publishes this warp's part, and moves to the next stage.
  FLASH_EXT_DEVICE void publish(RingBarriers<kStages>& ring) {
    finish_shared_accesses();
    arrive_as_warp(ring.full[this->stage]);
    this->advance();
  }
};

template <int kStages>
struct RingReader : RingPosition<kStages> {
  FLASH_EXT_DEVICE void wait(RingBarriers<kStages>& ring) const {
    wait_on(ring.full[this->stage], this->parity);
  }

  // The whole warp calls it, after its last read.
  FLASH_EXT_DEVICE void hand_back(RingBarriers<kStages>& ring) const {
    keep_accesses_in_place();
    arrive_as_warp(ring.empty[this->stage]);
  }

  FLASH_EXT_DEVICE void release(RingBarriers<kStages>& ring) {
    hand_back(ring);
    this->advance();
  }
};

}  // namespace flash_ext
